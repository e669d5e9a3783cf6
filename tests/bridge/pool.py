"""Gloo processes on loopback that run the tests' functions. Starting one costs seconds."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback

import torch
import torch.distributed as dist

_PATIENCE_SECONDS = 600

# A fork of pytest itself would inherit gRPC's and OpenMP's locks, but not their threads.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch._dynamo", "torch.distributed.tensor", "tests.bridge.zoo"])


class Pool:
    """Starts its processes when first needed, and again after a call that failed."""

    def __init__(self, size=4):
        self._size = size
        self._processes, self._pipes, self._folder = [], [], None

    def run(self, function, *args, **kwargs):
        """Calls a module's function on every rank, and returns the results by rank."""
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send_bytes(pickle.dumps((function, args, kwargs)))
            return self._collect()
        except BaseException:
            for process in self._processes:
                process.kill()  # It may be waiting in a collective.
            self.close()
            raise

    def close(self):
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join()
        if self._folder:
            self._folder.cleanup()
        self._processes, self._pipes, self._folder = [], [], None

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self._size):
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(
                target=_serve, args=(rank, self._size, self._folder.name, theirs), daemon=True
            )
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def _collect(self):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        results, waiting = {}, {pipe: rank for rank, pipe in enumerate(self._pipes)}
        while waiting:
            ready = multiprocessing.connection.wait(list(waiting), deadline - time.monotonic())
            if not ready:
                raise TimeoutError(f"ranks {sorted(waiting.values())} hang")
            for pipe in ready:
                rank = waiting.pop(pipe)
                results[rank], failure = pickle.loads(pipe.recv_bytes())
                if failure:
                    raise AssertionError(f"rank {rank} failed:\n{failure}")
        return [results[rank] for rank in range(self._size)]


def _serve(rank, size, folder, pipe):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size
    )
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args, kwargs = pickle.loads(request)
            reply = pickle.dumps((function(*args, **kwargs), None))
        except BaseException:  # Neither pytest's failures nor checkpoints' errors are Exceptions.
            reply = pickle.dumps((None, traceback.format_exc()))
        pipe.send_bytes(reply)
