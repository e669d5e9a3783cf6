"""A thousand ranks, each on its own connection, ask for one plan at once."""

import time
from argparse import Namespace
from collections.abc import Iterator

from tests.bench.processes import Server
from tests.bench.report import Figure, duration
from tests.server.load.requests import fingerprint, llama, variant
from tests.server.load.rig import CAP_BYTES, capped_server

_RANKS = 1000


def measure(_: Namespace) -> Iterator[Figure]:
    request = llama()
    with capped_server() as rig:
        server = Server(rig.server.address, rig.server.process.pid)
        channels = [rig.connect() for _ in range(_RANKS)]
        start, cpu_at_start = time.monotonic(), server.cpu_seconds()
        calls = [rig.send("PlanGraph", request, channel=c, read=fingerprint) for c in channels]
        fingerprints = {call.result() for call in calls}
        seconds, cpu_seconds = time.monotonic() - start, server.cpu_seconds() - cpu_at_start
        searches, peak_bytes = rig.metric("plan_searches_total"), rig.peak_bytes()

        cpu_at_start = server.cpu_seconds()
        reply_bytes = rig.send("PlanGraph", variant(request, 1), read=len).result()
        search_seconds = server.cpu_seconds() - cpu_at_start

    name = f"{_RANKS:,} ranks"
    basis = f"all answered in {duration(seconds)}"
    yield Figure(f"{name}: searches", searches, "", "at most", 1, basis)
    basis = f"requests of {len(request) / 1e3:.0f} kB, replies of {reply_bytes / 1e3:.0f} kB"
    yield Figure(f"{name}: fingerprints", len(fingerprints), "", "at most", 1, basis)
    each = cpu_seconds / _RANKS
    basis = f"{duration(each)} and {duration(search_seconds)}"
    yield Figure(
        f"{name}: CPU each / a plan alone", each / search_seconds, "x", "under", 0.1, basis
    )
    yield Figure(f"{name}: peak memory", peak_bytes / 1e6, " MB", "under", CAP_BYTES / 1e6, "")
