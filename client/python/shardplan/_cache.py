"""Remembers recent answers."""

import hashlib
from collections import OrderedDict

from shardplan import _fork
from shardplan.inference import Answer
from shardplan.v1.inference_pb2 import InferSpmdRequest


def cache_key(request: InferSpmdRequest) -> bytes:
    """Equal only where the server would read the same bytes, which tell True from 1.

    A digest keeps an entry small however many process ids its mesh lists.
    """
    return hashlib.sha256(request.SerializeToString(deterministic=True)).digest()


class AnswerCache:
    """Thread-safe, and drops the least recently used. Answers are immutable, so it shares them.

    functools.lru_cache will not do: a batch looks its items up first and stores them later.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._answers: OrderedDict[bytes, Answer] = OrderedDict()

    def get(self, key: bytes) -> Answer | None:
        with _fork.LOCK:
            if key in self._answers:
                self._answers.move_to_end(key)
            return self._answers.get(key)

    def put(self, key: bytes, answer: Answer) -> None:
        with _fork.LOCK:
            self._answers[key] = answer
            if len(self._answers) > self._capacity:
                self._answers.popitem(last=False)

    def clear(self) -> None:
        with _fork.LOCK:
            self._answers.clear()
