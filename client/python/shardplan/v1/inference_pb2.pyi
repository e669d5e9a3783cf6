from google.protobuf import struct_pb2 as _struct_pb2
from shardplan.v1 import placement_pb2 as _placement_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BatchInferSpmdRequest(_message.Message):
    __slots__ = ["requests"]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[InferSpmdRequest]
    def __init__(self, requests: _Optional[_Iterable[_Union[InferSpmdRequest, _Mapping]]] = ...) -> None: ...

class BatchInferSpmdResponse(_message.Message):
    __slots__ = ["results"]
    class Error(_message.Message):
        __slots__ = ["code", "message"]
        CODE_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        code: int
        message: str
        def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...
    class Result(_message.Message):
        __slots__ = ["error", "response"]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        RESPONSE_FIELD_NUMBER: _ClassVar[int]
        error: BatchInferSpmdResponse.Error
        response: InferSpmdResponse
        def __init__(self, response: _Optional[_Union[InferSpmdResponse, _Mapping]] = ..., error: _Optional[_Union[BatchInferSpmdResponse.Error, _Mapping]] = ...) -> None: ...
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[BatchInferSpmdResponse.Result]
    def __init__(self, results: _Optional[_Iterable[_Union[BatchInferSpmdResponse.Result, _Mapping]]] = ...) -> None: ...

class CustomRule(_message.Message):
    __slots__ = ["op", "signature", "sizes", "summed", "whole"]
    class SizesEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    OP_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    SUMMED_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    op: str
    signature: str
    sizes: _containers.ScalarMap[str, int]
    summed: _containers.RepeatedScalarFieldContainer[str]
    whole: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, op: _Optional[str] = ..., signature: _Optional[str] = ..., sizes: _Optional[_Mapping[str, int]] = ..., whole: _Optional[_Iterable[str]] = ..., summed: _Optional[_Iterable[str]] = ...) -> None: ...

class InferSpmdRequest(_message.Message):
    __slots__ = ["attrs", "custom_rules", "direction", "inputs", "op", "outputs", "process_mesh"]
    class Direction(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_RULES_FIELD_NUMBER: _ClassVar[int]
    DIRECTION_FIELD_NUMBER: _ClassVar[int]
    DIRECTION_UNSPECIFIED: InferSpmdRequest.Direction
    FORWARD: InferSpmdRequest.Direction
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PROCESS_MESH_FIELD_NUMBER: _ClassVar[int]
    REVERSE: InferSpmdRequest.Direction
    attrs: _struct_pb2.Struct
    custom_rules: _containers.RepeatedCompositeFieldContainer[CustomRule]
    direction: InferSpmdRequest.Direction
    inputs: _containers.RepeatedCompositeFieldContainer[_placement_pb2.TensorSpec]
    op: str
    outputs: _containers.RepeatedCompositeFieldContainer[_placement_pb2.TensorSpec]
    process_mesh: _placement_pb2.ProcessMesh
    def __init__(self, op: _Optional[str] = ..., process_mesh: _Optional[_Union[_placement_pb2.ProcessMesh, _Mapping]] = ..., inputs: _Optional[_Iterable[_Union[_placement_pb2.TensorSpec, _Mapping]]] = ..., attrs: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., outputs: _Optional[_Iterable[_Union[_placement_pb2.TensorSpec, _Mapping]]] = ..., direction: _Optional[_Union[InferSpmdRequest.Direction, str]] = ..., custom_rules: _Optional[_Iterable[_Union[CustomRule, _Mapping]]] = ...) -> None: ...

class InferSpmdResponse(_message.Message):
    __slots__ = ["inputs", "obligations", "outputs"]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OBLIGATIONS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[_placement_pb2.TensorSpec]
    obligations: _containers.RepeatedCompositeFieldContainer[Obligation]
    outputs: _containers.RepeatedCompositeFieldContainer[_placement_pb2.TensorSpec]
    def __init__(self, inputs: _Optional[_Iterable[_Union[_placement_pb2.TensorSpec, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[_placement_pb2.TensorSpec, _Mapping]]] = ..., obligations: _Optional[_Iterable[_Union[Obligation, _Mapping]]] = ...) -> None: ...

class Obligation(_message.Message):
    __slots__ = ["kind", "mesh_dims"]
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    DISTINCT_SEEDS: Obligation.Kind
    GLOBAL_COUNT: Obligation.Kind
    KERNEL_COMMUNICATES: Obligation.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    KIND_UNSPECIFIED: Obligation.Kind
    LOCAL_SHAPE: Obligation.Kind
    MASK_LOOKUP: Obligation.Kind
    MESH_DIMS_FIELD_NUMBER: _ClassVar[int]
    kind: Obligation.Kind
    mesh_dims: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, kind: _Optional[_Union[Obligation.Kind, str]] = ..., mesh_dims: _Optional[_Iterable[int]] = ...) -> None: ...
