from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Cluster(_message.Message):
    __slots__ = ["flops_per_second", "links", "memory_bytes", "memory_bytes_per_second"]
    class Link(_message.Message):
        __slots__ = ["bytes_per_second", "latency_seconds"]
        BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
        LATENCY_SECONDS_FIELD_NUMBER: _ClassVar[int]
        bytes_per_second: float
        latency_seconds: float
        def __init__(self, bytes_per_second: _Optional[float] = ..., latency_seconds: _Optional[float] = ...) -> None: ...
    FLOPS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    flops_per_second: float
    links: _containers.RepeatedCompositeFieldContainer[Cluster.Link]
    memory_bytes: int
    memory_bytes_per_second: float
    def __init__(self, links: _Optional[_Iterable[_Union[Cluster.Link, _Mapping]]] = ..., flops_per_second: _Optional[float] = ..., memory_bytes_per_second: _Optional[float] = ..., memory_bytes: _Optional[int] = ...) -> None: ...

class Cost(_message.Message):
    __slots__ = ["bytes_sent", "collectives", "communication_seconds", "compute_seconds", "seconds"]
    BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVES_FIELD_NUMBER: _ClassVar[int]
    COMMUNICATION_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    bytes_sent: float
    collectives: int
    communication_seconds: float
    compute_seconds: float
    seconds: float
    def __init__(self, seconds: _Optional[float] = ..., bytes_sent: _Optional[float] = ..., collectives: _Optional[int] = ..., communication_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ...) -> None: ...
