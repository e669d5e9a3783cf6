"""PlanReshard and ListStrategies on a 2x4x8 mesh, beside DTensor."""

import functools
import itertools
import random
import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing

from shardplan import Client, Mesh, Tensor
from tests.bench.processes import Peer, Server, fresh_server
from tests.bench.report import Figure, Turns, duration

_Roles = tuple[int | str | None, ...]
"""Per mesh dim: the tensor dim that it cuts, "sum" or None. DTensor can say no more."""

_MESH = Mesh([2, 4, 8])
_ACTIVATION = [64, 2048, 4096]
_ROUNDS, _MOVES, _CALLS_PER_TURN = 5, 25, 40
# The subtraction is within noise of zero for the easiest moves.
_RESOLUTION_SECONDS = 1e-6


def measure(flags: Namespace) -> Iterator[Figure]:
    rounds = flags.rounds or _ROUNDS
    with (
        fresh_server() as server,
        Client(server.address) as client,
        closing(Peer("dtensor")) as dtensor,
    ):
        client.wait_until_ready()
        yield _reshards(server, client, dtensor, rounds)
        yield _strategies(server, client, dtensor, rounds)


def _reshards(server: Server, client: Client, dtensor: Peer, rounds: int) -> Figure:
    theirs, ours, slowest = [], [], []
    for _ in range(rounds):
        searches, net_seconds = [], []
        for source, target in _moves():
            move = {"mesh": _MESH.shape, "shape": _ACTIVATION, "source": source, "target": target}
            searches.append(dtensor.run("reshard", **move))
            call = functools.partial(client.plan_reshard, _MESH, _placed(source), _placed(target))
            net = _seconds_per_call(server, call) - _seconds_per_call(server, client.server_info)
            net_seconds.append(max(net, _RESOLUTION_SECONDS))
        theirs.append(statistics.median(searches))
        ours.append(statistics.median(net_seconds))
        slowest.append(max(net_seconds))
    turns = Turns(theirs, ours)
    basis = f"{turns}; the slowest reshard {duration(statistics.median(slowest))}"
    return Figure("DTensor's search / reshard", turns.ratio, "x", "at least", 100, basis)


def _strategies(server: Server, client: Client, dtensor: Peer, rounds: int) -> Figure:
    x = Tensor(_ACTIVATION, [0, 2, 1], dtype="bfloat16")
    weight = Tensor([4096, 14336], [2, 1], dtype="bfloat16")
    listed = client.list_strategies("matmul", _MESH, [x, weight])
    if listed.truncated:
        raise RuntimeError("the server cut the list of strategies short")
    theirs, ours = [], []
    for _ in range(rounds):
        by_op = dtensor.run("propagation", mesh=_MESH.shape, samples=5)
        theirs.append(statistics.median(by_op.values()))
        call = functools.partial(client.list_strategies, "matmul", _MESH, [x, weight])
        ours.append(_seconds_per_call(server, call, calls=5))
    turns = Turns(ours, theirs)
    basis = f"{turns}; {len(listed.strategies)} strategies"
    return Figure("ListStrategies / DTensor's first op", turns.ratio, "x", "under", 1, basis)


def _moves() -> list[tuple[_Roles, _Roles]]:
    """A seeded sample. DTensor's targets cannot be partial."""
    roles = [None, *range(len(_ACTIVATION))]
    sources = itertools.product([*roles, "sum"], repeat=len(_MESH.shape))
    targets = itertools.product(roles, repeat=len(_MESH.shape))
    moves = [move for move in itertools.product(sources, targets) if move[0] != move[1]]
    return random.Random(1).sample(moves, _MOVES)


def _placed(roles: _Roles) -> Tensor:
    def mesh_dims(wanted: int | str) -> list[int]:
        return [mesh_dim for mesh_dim, role in enumerate(roles) if role == wanted]

    cuts = map(mesh_dims, range(len(_ACTIVATION)))
    return Tensor(_ACTIVATION, cuts, dict.fromkeys(mesh_dims("sum"), "sum"), "bfloat16")


def _seconds_per_call(
    server: Server, call: Callable[[], object], calls: int = _CALLS_PER_TURN
) -> float:
    before = server.cpu_seconds()
    for _ in range(calls):
        call()
    return (server.cpu_seconds() - before) / calls
