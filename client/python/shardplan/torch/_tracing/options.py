"""What the user chose that bears on a model's graph. Plan files hold it as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from shardplan.inference import CustomRule


@dataclass(frozen=True)
class ImportOptions:
    """Dtypes go by name, as in "bfloat16".

    Attributes:
        device_type: Whose rules autocast follows.
        autocast_dtype: That of the autocast around the call, if there is one.
        param_dtype: In which the model sees its floating-point parameters and arguments.
        master_dtype: That of all trained parameters, if the plan can count master weights in it.
        frozen: The parameters that were not trained when it was planned, and so have none.
        version: 1 for the plans of release 0.1.0. They followed the CPU's autocast on any device,
            fused nothing across its casts, and recomputed nothing.
    """

    custom_rules: tuple[CustomRule, ...] = ()
    replicate_unsupported: bool = False
    device_type: str = "cpu"
    autocast_dtype: str | None = None
    param_dtype: str | None = None
    master_dtype: str | None = None
    frozen: Sequence[str] = ()
    version: int = 2

    def __post_init__(self) -> None:
        object.__setattr__(self, "frozen", tuple(self.frozen))

    def on(self, device_type: str) -> "ImportOptions":
        """For a run on such a device, whichever was planned for."""
        return self if self.version == 1 else replace(self, device_type=device_type)


def dtype_named(name: str | None) -> torch.dtype | None:
    dtype: torch.dtype | None = None if name is None else getattr(torch, name)
    return dtype
