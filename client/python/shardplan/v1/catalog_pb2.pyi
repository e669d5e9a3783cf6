from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetServerInfoRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class GetServerInfoResponse(_message.Message):
    __slots__ = ["limits", "version"]
    class LimitsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    limits: _containers.ScalarMap[str, int]
    version: str
    def __init__(self, version: _Optional[str] = ..., limits: _Optional[_Mapping[str, int]] = ...) -> None: ...

class ListRulesRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class ListRulesResponse(_message.Message):
    __slots__ = ["rules"]
    class Attr(_message.Message):
        __slots__ = ["alias", "default_value", "name", "type"]
        ALIAS_FIELD_NUMBER: _ClassVar[int]
        DEFAULT_VALUE_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        TYPE_FIELD_NUMBER: _ClassVar[int]
        alias: str
        default_value: _struct_pb2.Value
        name: str
        type: str
        def __init__(self, name: _Optional[str] = ..., type: _Optional[str] = ..., default_value: _Optional[_Union[_struct_pb2.Value, _Mapping]] = ..., alias: _Optional[str] = ...) -> None: ...
    class Operand(_message.Message):
        __slots__ = ["is_list", "is_optional", "name"]
        IS_LIST_FIELD_NUMBER: _ClassVar[int]
        IS_OPTIONAL_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        is_list: bool
        is_optional: bool
        name: str
        def __init__(self, name: _Optional[str] = ..., is_optional: bool = ..., is_list: bool = ...) -> None: ...
    class Rule(_message.Message):
        __slots__ = ["alias_of", "attrs", "inputs", "op", "outputs", "second_form"]
        ALIAS_OF_FIELD_NUMBER: _ClassVar[int]
        ATTRS_FIELD_NUMBER: _ClassVar[int]
        INPUTS_FIELD_NUMBER: _ClassVar[int]
        OP_FIELD_NUMBER: _ClassVar[int]
        OUTPUTS_FIELD_NUMBER: _ClassVar[int]
        SECOND_FORM_FIELD_NUMBER: _ClassVar[int]
        alias_of: str
        attrs: _containers.RepeatedCompositeFieldContainer[ListRulesResponse.Attr]
        inputs: _containers.RepeatedCompositeFieldContainer[ListRulesResponse.Operand]
        op: str
        outputs: _containers.RepeatedCompositeFieldContainer[ListRulesResponse.Operand]
        second_form: ListRulesResponse.Rule
        def __init__(self, op: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[ListRulesResponse.Operand, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[ListRulesResponse.Operand, _Mapping]]] = ..., attrs: _Optional[_Iterable[_Union[ListRulesResponse.Attr, _Mapping]]] = ..., alias_of: _Optional[str] = ..., second_form: _Optional[_Union[ListRulesResponse.Rule, _Mapping]] = ...) -> None: ...
    RULES_FIELD_NUMBER: _ClassVar[int]
    rules: _containers.RepeatedCompositeFieldContainer[ListRulesResponse.Rule]
    def __init__(self, rules: _Optional[_Iterable[_Union[ListRulesResponse.Rule, _Mapping]]] = ...) -> None: ...
