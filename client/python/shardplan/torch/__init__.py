"""Plans an unmodified PyTorch model, and runs it as planned."""

from typing import TYPE_CHECKING

from shardplan._unsupported import UnsupportedOpsError
from shardplan.torch._model_plan import ModelPlan, load_plan
from shardplan.torch._parallelize import parallelize
from shardplan.torch._planning import plan
from shardplan.torch._runtime.measure import measure

if TYPE_CHECKING:
    from shardplan.torch._trainer import Trainer as Trainer
else:

    def __getattr__(name: str) -> object:
        """`Trainer` needs transformers, so it is imported on use, and left out of `__all__`."""
        if name != "Trainer":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from shardplan.torch._trainer import Trainer

        return Trainer


__all__ = ["ModelPlan", "UnsupportedOpsError", "load_plan", "measure", "parallelize", "plan"]
