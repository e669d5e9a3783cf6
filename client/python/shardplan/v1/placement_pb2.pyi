from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ProcessMesh(_message.Message):
    __slots__ = ["dim_names", "process_ids", "shape"]
    DIM_NAMES_FIELD_NUMBER: _ClassVar[int]
    PROCESS_IDS_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    dim_names: _containers.RepeatedScalarFieldContainer[str]
    process_ids: _containers.RepeatedScalarFieldContainer[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., process_ids: _Optional[_Iterable[int]] = ..., dim_names: _Optional[_Iterable[str]] = ...) -> None: ...

class TensorDistAttr(_message.Message):
    __slots__ = ["dims_mapping", "multi_dims_mapping", "partial"]
    class MeshDims(_message.Message):
        __slots__ = ["mesh_dims"]
        MESH_DIMS_FIELD_NUMBER: _ClassVar[int]
        mesh_dims: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, mesh_dims: _Optional[_Iterable[int]] = ...) -> None: ...
    class Partial(_message.Message):
        __slots__ = ["mesh_dim", "reduce"]
        class Reduce(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = []
        ALL: TensorDistAttr.Partial.Reduce
        ANY: TensorDistAttr.Partial.Reduce
        AVG: TensorDistAttr.Partial.Reduce
        MAX: TensorDistAttr.Partial.Reduce
        MESH_DIM_FIELD_NUMBER: _ClassVar[int]
        MIN: TensorDistAttr.Partial.Reduce
        PROD: TensorDistAttr.Partial.Reduce
        REDUCE_FIELD_NUMBER: _ClassVar[int]
        REDUCE_UNSPECIFIED: TensorDistAttr.Partial.Reduce
        SUM: TensorDistAttr.Partial.Reduce
        mesh_dim: int
        reduce: TensorDistAttr.Partial.Reduce
        def __init__(self, mesh_dim: _Optional[int] = ..., reduce: _Optional[_Union[TensorDistAttr.Partial.Reduce, str]] = ...) -> None: ...
    DIMS_MAPPING_FIELD_NUMBER: _ClassVar[int]
    MULTI_DIMS_MAPPING_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    dims_mapping: _containers.RepeatedScalarFieldContainer[int]
    multi_dims_mapping: _containers.RepeatedCompositeFieldContainer[TensorDistAttr.MeshDims]
    partial: _containers.RepeatedCompositeFieldContainer[TensorDistAttr.Partial]
    def __init__(self, dims_mapping: _Optional[_Iterable[int]] = ..., multi_dims_mapping: _Optional[_Iterable[_Union[TensorDistAttr.MeshDims, _Mapping]]] = ..., partial: _Optional[_Iterable[_Union[TensorDistAttr.Partial, _Mapping]]] = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ["absent", "dist_attr", "dtype", "shape"]
    ABSENT_FIELD_NUMBER: _ClassVar[int]
    DIST_ATTR_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    absent: bool
    dist_attr: TensorDistAttr
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., dist_attr: _Optional[_Union[TensorDistAttr, _Mapping]] = ..., dtype: _Optional[str] = ..., absent: bool = ...) -> None: ...
