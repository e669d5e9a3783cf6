"""Questions about one operator, and their answers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, SupportsIndex

from shardplan import _checks
from shardplan.cost import ClusterLike, Cost
from shardplan.placement import Mesh, MeshDim, Tensor
from shardplan.reshard import Reshard, StepKind

Policy = Literal["propagate", "cheapest"]
"""Whether to follow the given placements, or to take what costs least."""

ObligationKind = Literal[
    "mask_lookup",
    "distinct_seeds",
    "kernel_communicates",
    "global_count",
    "local_shape",
    "balance_queries",
    "route_tokens",
]
"""What a caller can owe. proto/shardplan/v1/inference.proto defines each kind."""


@dataclass(frozen=True, init=False)
class CustomRule:
    """A rule for an op that the server does not know. That of "<op>_grad" is derived from it.

    Args:
        op: The op's name. It must not be a built-in one.
        signature: Factor names per dim, as in "... k, k (h d) -> ... h d".
        sizes: Sizes of the factors that the input shapes do not settle. Kept as sorted pairs.
        whole: Factors that are never cut.
        summed: Factors whose cut leaves each output that lacks them a partial sum.
    """

    op: str
    signature: str
    sizes: tuple[tuple[str, int], ...]
    whole: tuple[str, ...]
    summed: tuple[str, ...]

    def __init__(
        self,
        op: str,
        signature: str,
        *,
        sizes: Mapping[str, SupportsIndex] | Sequence[tuple[str, SupportsIndex]] = (),
        whole: Iterable[str] = (),
        summed: Iterable[str] = (),
    ) -> None:
        vars(self).update(
            op=_checks.text("op", op),
            signature=_checks.text("signature", signature),
            sizes=_checks.entries("sizes", sizes, _checks.text, _checks.integer),
            whole=_checks.each("whole", whole, _checks.text),
            summed=_checks.each("summed", summed, _checks.text),
        )


@dataclass(frozen=True)
class Query:
    """The arguments of `Client.infer`, as one item of a batch.

    They are read and checked only when the batch is sent, so that a bad one fails alone.
    """

    op: str
    mesh: Mesh
    inputs: Sequence[Tensor | None]
    attrs: Mapping[str, object] | None = None
    _: KW_ONLY
    outputs: Sequence[Tensor | None] = ()
    reverse: bool = False
    custom_rules: Sequence[CustomRule] = ()
    policy: Policy = "propagate"
    cluster: ClusterLike | None = None
    explain: bool = False


@dataclass(frozen=True)
class Exchange:
    """A collective that a kernel runs itself: `what` it carries, and the first process's bytes."""

    kind: StepKind
    what: str
    bytes: float


@dataclass(frozen=True)
class Obligation:
    """What the caller must do beyond running the plain kernel, and the mesh dims that cause it.

    Where the answer is priced, a kernel that communicates has its `exchanges`, in order, and their
    `cost`.
    """

    kind: ObligationKind
    mesh_dims: tuple[MeshDim, ...]
    cost: Cost | None = None
    exchanges: tuple[Exchange, ...] = ()


@dataclass(frozen=True)
class Answer:
    """With the inputs placed so and the obligations met, the op's kernel yields these outputs.

    An input that differs from the one given must be resharded first. Absent operands are None.
    The policy "cheapest" and `explain` add a reshard per input and the cost; only `explain` adds
    the explanation.
    """

    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor | None, ...]
    obligations: tuple[Obligation, ...]
    reshards: tuple[Reshard, ...] = ()
    cost: Cost | None = None
    explanation: str = ""


@dataclass(frozen=True)
class Strategy:
    """One sound way to run an op. Its cost covers a reshard per input, kernel and obligations."""

    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor | None, ...]
    obligations: tuple[Obligation, ...]
    reshards: tuple[Reshard, ...]
    cost: Cost


@dataclass(frozen=True)
class StrategyList:
    """An op's strategies, cheapest first, and whether a limit left some out."""

    strategies: tuple[Strategy, ...]
    truncated: bool
