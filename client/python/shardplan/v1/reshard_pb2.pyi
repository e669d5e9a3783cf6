from shardplan.v1 import cost_pb2 as _cost_pb2
from shardplan.v1 import placement_pb2 as _placement_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PlanReshardRequest(_message.Message):
    __slots__ = ["cluster", "process_mesh", "target", "tensor"]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    PROCESS_MESH_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    cluster: _cost_pb2.Cluster
    process_mesh: _placement_pb2.ProcessMesh
    target: _placement_pb2.TensorDistAttr
    tensor: _placement_pb2.TensorSpec
    def __init__(self, process_mesh: _Optional[_Union[_placement_pb2.ProcessMesh, _Mapping]] = ..., tensor: _Optional[_Union[_placement_pb2.TensorSpec, _Mapping]] = ..., target: _Optional[_Union[_placement_pb2.TensorDistAttr, _Mapping]] = ..., cluster: _Optional[_Union[_cost_pb2.Cluster, _Mapping]] = ...) -> None: ...

class PlanReshardResponse(_message.Message):
    __slots__ = ["reshard"]
    RESHARD_FIELD_NUMBER: _ClassVar[int]
    reshard: Reshard
    def __init__(self, reshard: _Optional[_Union[Reshard, _Mapping]] = ...) -> None: ...

class Reshard(_message.Message):
    __slots__ = ["cost", "once", "overlapped", "reused", "shape_only", "steps"]
    class Step(_message.Message):
        __slots__ = ["cost", "gathered_dim", "kind", "mesh_dims", "result", "scattered_dim"]
        class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = []
        ALL_GATHER: Reshard.Step.Kind
        ALL_REDUCE: Reshard.Step.Kind
        ALL_TO_ALL: Reshard.Step.Kind
        COST_FIELD_NUMBER: _ClassVar[int]
        GATHERED_DIM_FIELD_NUMBER: _ClassVar[int]
        KIND_FIELD_NUMBER: _ClassVar[int]
        KIND_UNSPECIFIED: Reshard.Step.Kind
        MAKE_PARTIAL: Reshard.Step.Kind
        MESH_DIMS_FIELD_NUMBER: _ClassVar[int]
        PERMUTE: Reshard.Step.Kind
        REDUCE_SCATTER: Reshard.Step.Kind
        RESULT_FIELD_NUMBER: _ClassVar[int]
        SCATTERED_DIM_FIELD_NUMBER: _ClassVar[int]
        SLICE: Reshard.Step.Kind
        cost: _cost_pb2.Cost
        gathered_dim: int
        kind: Reshard.Step.Kind
        mesh_dims: _containers.RepeatedScalarFieldContainer[int]
        result: _placement_pb2.TensorDistAttr
        scattered_dim: int
        def __init__(self, kind: _Optional[_Union[Reshard.Step.Kind, str]] = ..., mesh_dims: _Optional[_Iterable[int]] = ..., result: _Optional[_Union[_placement_pb2.TensorDistAttr, _Mapping]] = ..., cost: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ..., gathered_dim: _Optional[int] = ..., scattered_dim: _Optional[int] = ...) -> None: ...
    COST_FIELD_NUMBER: _ClassVar[int]
    ONCE_FIELD_NUMBER: _ClassVar[int]
    OVERLAPPED_FIELD_NUMBER: _ClassVar[int]
    REUSED_FIELD_NUMBER: _ClassVar[int]
    SHAPE_ONLY_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    cost: _cost_pb2.Cost
    once: bool
    overlapped: bool
    reused: bool
    shape_only: bool
    steps: _containers.RepeatedCompositeFieldContainer[Reshard.Step]
    def __init__(self, steps: _Optional[_Iterable[_Union[Reshard.Step, _Mapping]]] = ..., cost: _Optional[_Union[_cost_pb2.Cost, _Mapping]] = ..., reused: bool = ..., shape_only: bool = ..., once: bool = ..., overlapped: bool = ...) -> None: ...
