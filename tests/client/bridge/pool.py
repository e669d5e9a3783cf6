"""Processes on loopback that run the tests' functions. Starting one costs seconds."""

import datetime
import io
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

DIED = "died"

# A fork of pytest itself would inherit gRPC's and OpenMP's locks, but not their threads.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.tensor", "transformers.trainer", "tests.client.bridge.zoo"]
)


class Pool:
    """Starts its processes when first needed, and again after a call that failed.

    With `timeout_seconds` for its process group, a process may die, and its result is `DIED`.
    """

    def __init__(self, size=4, on_gpus=False, timeout_seconds=None):
        self._size, self._on_gpus = size, on_gpus
        self._timeout = timeout_seconds and datetime.timedelta(seconds=timeout_seconds)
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
        if self._on_gpus:  # No fork could use CUDA after a preloaded module had asked the driver.
            os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self._size):
            ours, theirs = _CONTEXT.Pipe()
            args = rank, self._size, self._on_gpus, self._timeout, self._folder.name, theirs
            process = _CONTEXT.Process(target=_serve, args=args, daemon=True)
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
                try:
                    results[rank], failure = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    results[rank], failure = DIED, None if self._timeout else "it died"
                if failure:
                    raise AssertionError(f"rank {rank} failed:\n{failure}")
        return [results[rank] for rank in range(self._size)]


class _ToCpu(pickle.Pickler):
    def reducer_override(self, value):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _take_gpu(rank, size):
    if torch.cuda.device_count() < size:
        # NCCL lets ranks share a GPU only if it takes them to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    torch.backends.cudnn.allow_tf32 = False  # The results are compared with the CPU's.
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _serve(rank, size, on_gpus, timeout, folder, pipe):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "nccl" if on_gpus else "gloo",
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=size,
        timeout=timeout,
        device_id=_take_gpu(rank, size) if on_gpus else None,
    )
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args, kwargs = pickle.loads(request)
            _ToCpu(written := io.BytesIO()).dump((function(*args, **kwargs), None))
            reply = written.getvalue()
        except BaseException:  # Neither pytest's failures nor checkpoints' errors are Exceptions.
            reply = pickle.dumps((None, traceback.format_exc()))
        pipe.send_bytes(reply)
