"""Keeps four threads calling with the Python client until standard input ends.

Fails if any call did. steady_caller.cc is its C++ twin.
"""

import argparse
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from shardplan import Client, Mesh, Tensor

THREADS = 4


def call_until(stop, client, request_bytes):
    mesh = Mesh([2], ["x" * request_bytes])
    for size in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(1)):
        assert client.infer("relu", mesh, [Tensor([size])]).outputs == (Tensor([size]),)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--server")
    parser.add_argument("--request_bytes", type=int)
    flags = parser.parse_args()
    stop = threading.Event()
    with Client(flags.server, cache_size=0) as client, ThreadPoolExecutor(THREADS) as pool:
        callers = [
            pool.submit(call_until, stop, client, flags.request_bytes) for _ in range(THREADS)
        ]
        sys.stdin.read()
        stop.set()
        for caller in callers:
            caller.result()


if __name__ == "__main__":
    main()
