from shardplan.v1 import cost_pb2 as _cost_pb2
from shardplan.v1 import placement_pb2 as _placement_pb2
from shardplan.v1 import reshard_pb2 as _reshard_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PlanSummary(_message.Message):
    __slots__ = ["input_groups", "memory", "memory_curve", "replays", "section_groups", "time", "traffic"]
    class InputGroup(_message.Message):
        __slots__ = ["count", "input", "names", "read_as", "zero_level"]
        COUNT_FIELD_NUMBER: _ClassVar[int]
        INPUT_FIELD_NUMBER: _ClassVar[int]
        NAMES_FIELD_NUMBER: _ClassVar[int]
        READ_AS_FIELD_NUMBER: _ClassVar[int]
        ZERO_LEVEL_FIELD_NUMBER: _ClassVar[int]
        count: int
        input: int
        names: str
        read_as: _containers.RepeatedCompositeFieldContainer[_placement_pb2.TensorSpec]
        zero_level: int
        def __init__(self, names: _Optional[str] = ..., count: _Optional[int] = ..., input: _Optional[int] = ..., read_as: _Optional[_Iterable[_Union[_placement_pb2.TensorSpec, _Mapping]]] = ..., zero_level: _Optional[int] = ...) -> None: ...
    class Memory(_message.Message):
        __slots__ = ["activations_bytes", "buffers_bytes", "copies_bytes", "gradients_bytes", "node", "optimizer_state_bytes", "weights_bytes"]
        ACTIVATIONS_BYTES_FIELD_NUMBER: _ClassVar[int]
        BUFFERS_BYTES_FIELD_NUMBER: _ClassVar[int]
        COPIES_BYTES_FIELD_NUMBER: _ClassVar[int]
        GRADIENTS_BYTES_FIELD_NUMBER: _ClassVar[int]
        NODE_FIELD_NUMBER: _ClassVar[int]
        OPTIMIZER_STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
        WEIGHTS_BYTES_FIELD_NUMBER: _ClassVar[int]
        activations_bytes: int
        buffers_bytes: int
        copies_bytes: int
        gradients_bytes: int
        node: int
        optimizer_state_bytes: int
        weights_bytes: int
        def __init__(self, weights_bytes: _Optional[int] = ..., gradients_bytes: _Optional[int] = ..., optimizer_state_bytes: _Optional[int] = ..., activations_bytes: _Optional[int] = ..., copies_bytes: _Optional[int] = ..., node: _Optional[int] = ..., buffers_bytes: _Optional[int] = ...) -> None: ...
    class Replays(_message.Message):
        __slots__ = ["cost", "count", "op"]
        COST_FIELD_NUMBER: _ClassVar[int]
        COUNT_FIELD_NUMBER: _ClassVar[int]
        OP_FIELD_NUMBER: _ClassVar[int]
        cost: _cost_pb2.Cost
        count: int
        op: str
        def __init__(self, op: _Optional[str] = ..., count: _Optional[int] = ..., cost: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ...) -> None: ...
    class Section(_message.Message):
        __slots__ = ["cost", "first_node", "inputs", "name", "node_count", "unusual_inputs", "unusual_nodes"]
        COST_FIELD_NUMBER: _ClassVar[int]
        FIRST_NODE_FIELD_NUMBER: _ClassVar[int]
        INPUTS_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        NODE_COUNT_FIELD_NUMBER: _ClassVar[int]
        UNUSUAL_INPUTS_FIELD_NUMBER: _ClassVar[int]
        UNUSUAL_NODES_FIELD_NUMBER: _ClassVar[int]
        cost: _cost_pb2.Cost
        first_node: int
        inputs: _containers.RepeatedScalarFieldContainer[int]
        name: str
        node_count: int
        unusual_inputs: _containers.RepeatedScalarFieldContainer[int]
        unusual_nodes: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, name: _Optional[str] = ..., first_node: _Optional[int] = ..., node_count: _Optional[int] = ..., inputs: _Optional[_Iterable[int]] = ..., cost: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ..., unusual_inputs: _Optional[_Iterable[int]] = ..., unusual_nodes: _Optional[_Iterable[int]] = ...) -> None: ...
    class SectionGroup(_message.Message):
        __slots__ = ["cost", "family", "name", "sections", "usual_group"]
        COST_FIELD_NUMBER: _ClassVar[int]
        FAMILY_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        SECTIONS_FIELD_NUMBER: _ClassVar[int]
        USUAL_GROUP_FIELD_NUMBER: _ClassVar[int]
        cost: _cost_pb2.Cost
        family: str
        name: str
        sections: _containers.RepeatedCompositeFieldContainer[PlanSummary.Section]
        usual_group: int
        def __init__(self, name: _Optional[str] = ..., family: _Optional[str] = ..., sections: _Optional[_Iterable[_Union[PlanSummary.Section, _Mapping]]] = ..., cost: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ..., usual_group: _Optional[int] = ...) -> None: ...
    class Time(_message.Message):
        __slots__ = ["activations", "backward", "forward", "gradients", "optimizer", "recomputation", "sends", "weights"]
        ACTIVATIONS_FIELD_NUMBER: _ClassVar[int]
        BACKWARD_FIELD_NUMBER: _ClassVar[int]
        FORWARD_FIELD_NUMBER: _ClassVar[int]
        GRADIENTS_FIELD_NUMBER: _ClassVar[int]
        OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
        RECOMPUTATION_FIELD_NUMBER: _ClassVar[int]
        SENDS_FIELD_NUMBER: _ClassVar[int]
        WEIGHTS_FIELD_NUMBER: _ClassVar[int]
        activations: _cost_pb2.Cost
        backward: _cost_pb2.Cost
        forward: _cost_pb2.Cost
        gradients: _cost_pb2.Cost
        optimizer: _cost_pb2.Cost
        recomputation: _cost_pb2.Cost
        sends: _cost_pb2.Cost
        weights: _cost_pb2.Cost
        def __init__(self, forward: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ..., backward: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ..., weights: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ..., gradients: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ..., activations: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ..., recomputation: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ..., optimizer: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ..., sends: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ...) -> None: ...
    class Traffic(_message.Message):
        __slots__ = ["cost", "kind", "mesh_dims", "op"]
        COST_FIELD_NUMBER: _ClassVar[int]
        KIND_FIELD_NUMBER: _ClassVar[int]
        MESH_DIMS_FIELD_NUMBER: _ClassVar[int]
        OP_FIELD_NUMBER: _ClassVar[int]
        cost: _cost_pb2.Cost
        kind: _reshard_pb2.Reshard.Step.Kind
        mesh_dims: _containers.RepeatedScalarFieldContainer[int]
        op: str
        def __init__(self, kind: _Optional[_Union[_reshard_pb2.Reshard.Step.Kind, str]] = ..., op: _Optional[str] = ..., mesh_dims: _Optional[_Iterable[int]] = ..., cost: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ...) -> None: ...
    INPUT_GROUPS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_CURVE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    REPLAYS_FIELD_NUMBER: _ClassVar[int]
    SECTION_GROUPS_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    input_groups: _containers.RepeatedCompositeFieldContainer[PlanSummary.InputGroup]
    memory: PlanSummary.Memory
    memory_curve: _containers.RepeatedCompositeFieldContainer[PlanSummary.Memory]
    replays: _containers.RepeatedCompositeFieldContainer[PlanSummary.Replays]
    section_groups: _containers.RepeatedCompositeFieldContainer[PlanSummary.SectionGroup]
    time: PlanSummary.Time
    traffic: _containers.RepeatedCompositeFieldContainer[PlanSummary.Traffic]
    def __init__(self, traffic: _Optional[_Iterable[_Union[PlanSummary.Traffic, _Mapping]]] = ..., time: _Optional[_Union[PlanSummary.Time, _Mapping]] = ..., memory: _Optional[_Union[PlanSummary.Memory, _Mapping]] = ..., input_groups: _Optional[_Iterable[_Union[PlanSummary.InputGroup, _Mapping]]] = ..., section_groups: _Optional[_Iterable[_Union[PlanSummary.SectionGroup, _Mapping]]] = ..., replays: _Optional[_Iterable[_Union[PlanSummary.Replays, _Mapping]]] = ..., memory_curve: _Optional[_Iterable[_Union[PlanSummary.Memory, _Mapping]]] = ...) -> None: ...
