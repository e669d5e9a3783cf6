"""Traces a model without planning it."""

from shardplan.torch._tracing.options import ImportOptions
from shardplan.torch._tracing.trace import Capture


def trace(model, args, kwargs, options=None, *, training, grad_enabled=True):
    """With None for `training`, in the modes that its modules are in."""
    captured = Capture(model, args, kwargs, options or ImportOptions(), training, grad_enabled)
    return captured.trace(captured.usual_seeds if captured.is_training else ())
