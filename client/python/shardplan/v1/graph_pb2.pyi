from google.protobuf import struct_pb2 as _struct_pb2
from shardplan.v1 import cost_pb2 as _cost_pb2
from shardplan.v1 import inference_pb2 as _inference_pb2
from shardplan.v1 import placement_pb2 as _placement_pb2
from shardplan.v1 import reshard_pb2 as _reshard_pb2
from shardplan.v1 import summary_pb2 as _summary_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Graph(_message.Message):
    __slots__ = ["inputs", "nodes", "outputs", "pins"]
    class Input(_message.Message):
        __slots__ = ["frozen", "name", "parameter", "tensor"]
        FROZEN_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        PARAMETER_FIELD_NUMBER: _ClassVar[int]
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        frozen: bool
        name: str
        parameter: bool
        tensor: _placement_pb2.TensorSpec
        def __init__(self, name: _Optional[str] = ..., tensor: _Optional[_Union[_placement_pb2.TensorSpec, _Mapping]] = ..., parameter: bool = ..., frozen: bool = ...) -> None: ...
    class Node(_message.Message):
        __slots__ = ["attrs", "inputs", "op", "output_specs", "outputs", "scope"]
        ATTRS_FIELD_NUMBER: _ClassVar[int]
        INPUTS_FIELD_NUMBER: _ClassVar[int]
        OP_FIELD_NUMBER: _ClassVar[int]
        OUTPUTS_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_SPECS_FIELD_NUMBER: _ClassVar[int]
        SCOPE_FIELD_NUMBER: _ClassVar[int]
        attrs: _struct_pb2.Struct
        inputs: _containers.RepeatedScalarFieldContainer[str]
        op: str
        output_specs: _containers.RepeatedCompositeFieldContainer[_placement_pb2.TensorSpec]
        outputs: _containers.RepeatedScalarFieldContainer[str]
        scope: str
        def __init__(self, op: _Optional[str] = ..., inputs: _Optional[_Iterable[str]] = ..., outputs: _Optional[_Iterable[str]] = ..., attrs: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., output_specs: _Optional[_Iterable[_Union[_placement_pb2.TensorSpec, _Mapping]]] = ..., scope: _Optional[str] = ...) -> None: ...
    class Output(_message.Message):
        __slots__ = ["dist_attr", "name"]
        DIST_ATTR_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        dist_attr: _placement_pb2.TensorDistAttr
        name: str
        def __init__(self, name: _Optional[str] = ..., dist_attr: _Optional[_Union[_placement_pb2.TensorDistAttr, _Mapping]] = ...) -> None: ...
    class Pin(_message.Message):
        __slots__ = ["dist_attr", "open_mesh_dims", "tensor"]
        DIST_ATTR_FIELD_NUMBER: _ClassVar[int]
        OPEN_MESH_DIMS_FIELD_NUMBER: _ClassVar[int]
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        dist_attr: _placement_pb2.TensorDistAttr
        open_mesh_dims: _containers.RepeatedScalarFieldContainer[int]
        tensor: str
        def __init__(self, tensor: _Optional[str] = ..., dist_attr: _Optional[_Union[_placement_pb2.TensorDistAttr, _Mapping]] = ..., open_mesh_dims: _Optional[_Iterable[int]] = ...) -> None: ...
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PINS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[Graph.Input]
    nodes: _containers.RepeatedCompositeFieldContainer[Graph.Node]
    outputs: _containers.RepeatedCompositeFieldContainer[Graph.Output]
    pins: _containers.RepeatedCompositeFieldContainer[Graph.Pin]
    def __init__(self, inputs: _Optional[_Iterable[_Union[Graph.Input, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[Graph.Node, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[Graph.Output, _Mapping]]] = ..., pins: _Optional[_Iterable[_Union[Graph.Pin, _Mapping]]] = ...) -> None: ...

class PlanGraphRequest(_message.Message):
    __slots__ = ["cluster", "custom_rules", "dtensor_compatible", "graph", "policy", "process_mesh", "relative_gap", "training"]
    class Training(_message.Message):
        __slots__ = ["loss", "optimizer_bytes_per_element"]
        LOSS_FIELD_NUMBER: _ClassVar[int]
        OPTIMIZER_BYTES_PER_ELEMENT_FIELD_NUMBER: _ClassVar[int]
        loss: str
        optimizer_bytes_per_element: float
        def __init__(self, loss: _Optional[str] = ..., optimizer_bytes_per_element: _Optional[float] = ...) -> None: ...
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_RULES_FIELD_NUMBER: _ClassVar[int]
    DTENSOR_COMPATIBLE_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    PROCESS_MESH_FIELD_NUMBER: _ClassVar[int]
    RELATIVE_GAP_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    cluster: _cost_pb2.Cluster
    custom_rules: _containers.RepeatedCompositeFieldContainer[_inference_pb2.CustomRule]
    dtensor_compatible: bool
    graph: Graph
    policy: _inference_pb2.Policy
    process_mesh: _placement_pb2.ProcessMesh
    relative_gap: float
    training: PlanGraphRequest.Training
    def __init__(self, process_mesh: _Optional[_Union[_placement_pb2.ProcessMesh, _Mapping]] = ..., graph: _Optional[_Union[Graph, _Mapping]] = ..., cluster: _Optional[_Union[_cost_pb2.Cluster, _Mapping]] = ..., policy: _Optional[_Union[_inference_pb2.Policy, str]] = ..., training: _Optional[_Union[PlanGraphRequest.Training, _Mapping]] = ..., custom_rules: _Optional[_Iterable[_Union[_inference_pb2.CustomRule, _Mapping]]] = ..., relative_gap: _Optional[float] = ..., dtensor_compatible: bool = ...) -> None: ...

class PlanGraphResponse(_message.Message):
    __slots__ = ["cost", "fingerprint", "inputs", "lower_bound_seconds", "nodes", "outputs", "peak_memory_bytes", "summary"]
    class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    class Node(_message.Message):
        __slots__ = ["backward_of", "input_ties", "node", "output_ties", "role", "strategy"]
        BACKWARD_OF_FIELD_NUMBER: _ClassVar[int]
        INPUT_TIES_FIELD_NUMBER: _ClassVar[int]
        NODE_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_TIES_FIELD_NUMBER: _ClassVar[int]
        ROLE_FIELD_NUMBER: _ClassVar[int]
        STRATEGY_FIELD_NUMBER: _ClassVar[int]
        backward_of: int
        input_ties: _containers.RepeatedCompositeFieldContainer[PlanGraphResponse.Tie]
        node: Graph.Node
        output_ties: _containers.RepeatedCompositeFieldContainer[PlanGraphResponse.Tie]
        role: PlanGraphResponse.Role
        strategy: _inference_pb2.Strategy
        def __init__(self, node: _Optional[_Union[Graph.Node, _Mapping]] = ..., strategy: _Optional[_Union[_inference_pb2.Strategy, _Mapping]] = ..., backward_of: _Optional[int] = ..., role: _Optional[_Union[PlanGraphResponse.Role, str]] = ..., input_ties: _Optional[_Iterable[_Union[PlanGraphResponse.Tie, _Mapping]]] = ..., output_ties: _Optional[_Iterable[_Union[PlanGraphResponse.Tie, _Mapping]]] = ...) -> None: ...
    class Output(_message.Message):
        __slots__ = ["after_node", "gradient_of", "name", "reshard", "tensor"]
        AFTER_NODE_FIELD_NUMBER: _ClassVar[int]
        GRADIENT_OF_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        RESHARD_FIELD_NUMBER: _ClassVar[int]
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        after_node: int
        gradient_of: str
        name: str
        reshard: _reshard_pb2.Reshard
        tensor: _placement_pb2.TensorSpec
        def __init__(self, name: _Optional[str] = ..., tensor: _Optional[_Union[_placement_pb2.TensorSpec, _Mapping]] = ..., reshard: _Optional[_Union[_reshard_pb2.Reshard, _Mapping]] = ..., gradient_of: _Optional[str] = ..., after_node: _Optional[int] = ...) -> None: ...
    class Tie(_message.Message):
        __slots__ = ["index", "kind"]
        class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = []
        INDEX_FIELD_NUMBER: _ClassVar[int]
        INPUT: PlanGraphResponse.Tie.Kind
        INPUT_GRADIENT: PlanGraphResponse.Tie.Kind
        KIND_FIELD_NUMBER: _ClassVar[int]
        KIND_UNSPECIFIED: PlanGraphResponse.Tie.Kind
        OUTPUT: PlanGraphResponse.Tie.Kind
        OUTPUT_GRADIENT: PlanGraphResponse.Tie.Kind
        index: int
        kind: PlanGraphResponse.Tie.Kind
        def __init__(self, kind: _Optional[_Union[PlanGraphResponse.Tie.Kind, str]] = ..., index: _Optional[int] = ...) -> None: ...
    COST_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    FORWARD: PlanGraphResponse.Role
    GRADIENT: PlanGraphResponse.Role
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    LOWER_BOUND_SECONDS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PEAK_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    ROLE_UNSPECIFIED: PlanGraphResponse.Role
    SEED: PlanGraphResponse.Role
    SUM: PlanGraphResponse.Role
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    ZEROS: PlanGraphResponse.Role
    cost: _cost_pb2.Cost
    fingerprint: str
    inputs: _containers.RepeatedCompositeFieldContainer[Graph.Input]
    lower_bound_seconds: float
    nodes: _containers.RepeatedCompositeFieldContainer[PlanGraphResponse.Node]
    outputs: _containers.RepeatedCompositeFieldContainer[PlanGraphResponse.Output]
    peak_memory_bytes: int
    summary: _summary_pb2.PlanSummary
    def __init__(self, inputs: _Optional[_Iterable[_Union[Graph.Input, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[PlanGraphResponse.Node, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[PlanGraphResponse.Output, _Mapping]]] = ..., cost: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ..., peak_memory_bytes: _Optional[int] = ..., lower_bound_seconds: _Optional[float] = ..., fingerprint: _Optional[str] = ..., summary: _Optional[_Union[_summary_pb2.PlanSummary, _Mapping]] = ...) -> None: ...
