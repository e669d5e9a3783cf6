from shardplan.v1 import placement_pb2 as _placement_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LocateShardsRequest(_message.Message):
    __slots__ = ["process_ids", "process_mesh", "tensor"]
    PROCESS_IDS_FIELD_NUMBER: _ClassVar[int]
    PROCESS_MESH_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    process_ids: _containers.RepeatedScalarFieldContainer[int]
    process_mesh: _placement_pb2.ProcessMesh
    tensor: _placement_pb2.TensorSpec
    def __init__(self, process_mesh: _Optional[_Union[_placement_pb2.ProcessMesh, _Mapping]] = ..., tensor: _Optional[_Union[_placement_pb2.TensorSpec, _Mapping]] = ..., process_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class LocateShardsResponse(_message.Message):
    __slots__ = ["groups", "shards"]
    class Group(_message.Message):
        __slots__ = ["process_ids"]
        PROCESS_IDS_FIELD_NUMBER: _ClassVar[int]
        process_ids: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, process_ids: _Optional[_Iterable[int]] = ...) -> None: ...
    class Groups(_message.Message):
        __slots__ = ["groups"]
        GROUPS_FIELD_NUMBER: _ClassVar[int]
        groups: _containers.RepeatedCompositeFieldContainer[LocateShardsResponse.Group]
        def __init__(self, groups: _Optional[_Iterable[_Union[LocateShardsResponse.Group, _Mapping]]] = ...) -> None: ...
    class Shard(_message.Message):
        __slots__ = ["offset", "process_id", "shape"]
        OFFSET_FIELD_NUMBER: _ClassVar[int]
        PROCESS_ID_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        offset: _containers.RepeatedScalarFieldContainer[int]
        process_id: int
        shape: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, process_id: _Optional[int] = ..., offset: _Optional[_Iterable[int]] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    groups: _containers.RepeatedCompositeFieldContainer[LocateShardsResponse.Groups]
    shards: _containers.RepeatedCompositeFieldContainer[LocateShardsResponse.Shard]
    def __init__(self, shards: _Optional[_Iterable[_Union[LocateShardsResponse.Shard, _Mapping]]] = ..., groups: _Optional[_Iterable[_Union[LocateShardsResponse.Groups, _Mapping]]] = ...) -> None: ...
