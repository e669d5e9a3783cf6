"""Plans an unmodified PyTorch model, and runs it as planned."""

from shardplan.torch._lowering.unsupported import UnsupportedOpsError
from shardplan.torch._model_plan import ModelPlan, load_plan
from shardplan.torch._parallelize import parallelize
from shardplan.torch._planning import plan
from shardplan.torch._runtime.measure import measure

__all__ = ["ModelPlan", "UnsupportedOpsError", "load_plan", "measure", "parallelize", "plan"]
