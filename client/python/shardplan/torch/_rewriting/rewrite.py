"""All that is done to the trace of a call before it meets its plan."""

from dataclasses import dataclass
from typing import Any

from shardplan.torch._rewriting.forms import Form, Part, Way
from shardplan.torch._rewriting.results import keeping
from shardplan.torch._rewriting.split import Split
from shardplan.torch._tracing.trace import Trace


@dataclass(frozen=True)
class Rewrite:
    """By default it changes nothing.

    Attributes:
        keep: The large results that stay, or None for all of them.
        split: Into microbatches.
    """

    keep: tuple[str, ...] | None = None
    split: Split | None = None

    def apply(self, traced: Trace) -> Trace:
        """Raises Mismatch."""
        kept = traced if self.keep is None else keeping(traced, self.keep)
        return kept if self.split is None else self.split.apply(kept)

    def encode(self) -> dict[str, Any]:
        """As JSON."""
        split = self.split and {
            "count": self.split.count,
            "cuts": list(self.split.cuts.items()),  # Their order counts.
            "training": self.split.training,
            "ways": {
                call: [(way.inputs, way.outputs, way.draws) for way in ways]
                for call, ways in self.split.ways.items()
            },
        }
        return {"keep": self.keep, "split": split}

    @classmethod
    def decode(cls, content: dict[str, Any]) -> "Rewrite":
        keep, split = content.get("keep"), content.get("split")
        if split is not None:
            ways = {
                call: tuple(Way(_forms(ins), _forms(outs), draws) for ins, outs, draws in listed)
                for call, listed in split["ways"].items()
            }
            split = Split(split["count"], dict(split["cuts"]), split["training"], ways)
        return cls(None if keep is None else tuple(keep), split)


def _forms(entries: list[Any]) -> tuple[Form, ...]:
    return tuple(Part(*x) if isinstance(x, list) else x for x in entries)
