"""The arguments of `plan` that hold for every call of the model."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf import json_format

from shardplan.torch import _plan_file
from shardplan.v1.cost_pb2 import Cluster


@dataclass(frozen=True)
class Settings:
    """They are as `plan` describes them.

    Attributes:
        cluster: None if the plan's file does not say.
        pinned_arguments: Those that the user has pinned, by their names in the graph.
        reads_values: Whether the planned call's trace needs its arguments' values, which are the
            user's data, and which no file holds.
        shared: With a batch per rank, the planned call's tensors that have no rows.
    """

    cluster: Cluster | None = None
    pinned_arguments: tuple[str, ...] = ()
    reads_values: bool = False
    per_rank: bool = False
    pad: Mapping[str, float] = dataclasses.field(default_factory=dict)
    shared: tuple[str, ...] = ()
    recompute: bool = True
    overlap: bool = True
    reduce_dtype: str | None = None
    optimizer_bytes_per_element: float | None = None
    relative_gap: float | None = None
    timeout_seconds: float | None = None

    def encode(self) -> dict[str, Any]:
        """As JSON, whose numbers survive a tool that spells them anew."""
        fields = vars(self) | {"pad": dict(self.pad)}
        if self.cluster is not None:
            fields["cluster"] = json_format.MessageToJson(self.cluster, indent=None)
        return {name: _plan_file.encode_input(name, value) for name, value in fields.items()}

    @classmethod
    def decode(cls, content: Mapping[str, Any]) -> "Settings":
        fields = {name: _plan_file.decode_input(value) for name, value in content.items()}
        if fields.get("cluster") is not None:
            fields["cluster"] = json_format.Parse(fields["cluster"], Cluster())
        return cls(**fields)
