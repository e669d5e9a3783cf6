"""Short calls and memory while the server is asked for far more than it can do."""

import multiprocessing
import statistics
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor

import grpc
from grpc import StatusCode

from tests.bench.report import Figure, Turns, duration
from tests.server.load import requests
from tests.server.load.rig import CAP_BYTES, HEALTH_CHECK, Rig, capped_server, path_of

_ROUNDS, _PROBE_SECONDS, _OVERLOAD = 5, 2.0, 10
_PROBES = {"health check": (HEALTH_CHECK, b""), "InferSpmd": ("InferSpmd", requests.RELU)}


def measure(flags: Namespace) -> Iterator[Figure]:
    yield from _many_plans(flags.rounds or _ROUNDS)
    yield _heavy_mix()


def _many_plans(rounds: int) -> Iterator[Figure]:
    idle, loaded = [], []
    codes: Counter[StatusCode] = Counter()
    # The probes get a process of their own, or they would wait for the flood's interpreter.
    spawn = multiprocessing.get_context("spawn")
    with capped_server("--plan_cache_bytes=0") as rig, ProcessPoolExecutor(1, spawn) as prober:
        rate = _OVERLOAD * _plans_per_second(rig)
        flood_seconds = 0.0
        for _ in range(rounds):
            idle.append(prober.submit(_probe, rig.server.address).result())
            probing = prober.submit(_probe, rig.server.address)
            calls: list[grpc.Future] = []
            start = time.monotonic()
            while not probing.done():
                calls.append(_send_distinct_plan(rig, len(calls)))
                time.sleep(max(0, start + len(calls) / rate - time.monotonic()))
            flood_seconds += time.monotonic() - start
            loaded.append(probing.result())
            codes += _codes(calls, StatusCode.OK, StatusCode.UNAVAILABLE)
        peak_bytes = rig.peak_bytes()

    name = f"{_OVERLOAD}x the plans"
    for probe in _PROBES:
        turns = Turns([times[probe] for times in loaded], [times[probe] for times in idle])
        yield Figure(f"{name}: {probe} / idle", turns.ratio, "x", "at most", 5, str(turns))
    refused = 100 * codes[StatusCode.UNAVAILABLE] / codes.total()
    basis = f"{codes.total() / flood_seconds:.0f} sent a second; it takes {rate / _OVERLOAD:.0f}"
    yield Figure(f"{name}: refused", refused, "%", "at least", 50, basis)
    yield _memory(name, peak_bytes, "")


def _send_distinct_plan(rig: Rig, number: int) -> grpc.Future:
    return rig.send("PlanGraph", requests.variant(requests.llama(), number), read=len)


def _plans_per_second(rig: Rig) -> float:
    count = 8 * int(rig.metric('workers{pool="plans"}'))
    _send_distinct_plan(rig, count).result()
    start = time.monotonic()
    _codes([_send_distinct_plan(rig, number) for number in range(count)], StatusCode.OK)
    return count / (time.monotonic() - start)


def _probe(address: str) -> dict[str, float]:
    """Median seconds from a request to its reply."""
    seconds: dict[str, list[float]] = {probe: [] for probe in _PROBES}
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        end = time.monotonic() + _PROBE_SECONDS
        while time.monotonic() < end:
            for probe, (method, request) in _PROBES.items():
                call = channel.unary_unary(path_of(method))
                start = time.perf_counter()
                call(request)
                seconds[probe].append(time.perf_counter() - start)
                time.sleep(0.002)
    return {probe: statistics.median(times) for probe, times in seconds.items()}


def _heavy_mix() -> Figure:
    """Every way to take much memory at once, with threads for sixteen cores."""
    long_plan = requests.padded(requests.llama(), 60)
    mix = [
        *(("PlanGraph", requests.variant(requests.perceptron(50_000), n)) for n in range(6)),
        *(("PlanGraph", requests.variant(long_plan, n)) for n in range(12)),
        *[("InferSpmd", requests.swelling_inference())] * 16,
        *[("LocateShards", requests.many_shards(90_000))] * 16,
        ("PlanGraph", bytes(600 * requests.MIB)),
    ]
    # The allocator gives memory back but keeps the addresses, which such a mix fragments.
    with capped_server("--workers=16", "--plan_workers=16", cap_bytes=2 * CAP_BYTES) as rig:
        start = time.monotonic()
        calls = [rig.send(*call, channel=rig.connect(), read=len) for call in mix]
        codes = _codes(
            calls,
            StatusCode.OK,
            StatusCode.UNAVAILABLE,
            StatusCode.INVALID_ARGUMENT,
            StatusCode.RESOURCE_EXHAUSTED,
        )
        outcomes = ", ".join(f"{count} {code.name}" for code, count in codes.items())
        basis = f"{outcomes} in {duration(time.monotonic() - start)}"
        return _memory("a mix of the heaviest calls", rig.peak_bytes(), basis)


def _codes(calls: Iterable[grpc.Future], *expected: StatusCode) -> Counter[StatusCode]:
    codes = Counter(call.code() for call in calls)
    if not set(codes) <= set(expected):
        raise RuntimeError(f"calls ended with {codes}, expected only {expected}")
    return codes


def _memory(name: str, peak_bytes: int, basis: str) -> Figure:
    return Figure(f"{name}: peak memory", peak_bytes / 1e6, " MB", "under", CAP_BYTES / 1e6, basis)
