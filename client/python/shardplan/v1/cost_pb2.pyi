from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Cluster(_message.Message):
    __slots__ = ["flops_per_second", "hardware", "links", "memory_bytes", "memory_bytes_per_second", "overheads", "sustained"]
    class Link(_message.Message):
        __slots__ = ["bytes_per_second", "latency_seconds"]
        BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
        LATENCY_SECONDS_FIELD_NUMBER: _ClassVar[int]
        bytes_per_second: float
        latency_seconds: float
        def __init__(self, bytes_per_second: _Optional[float] = ..., latency_seconds: _Optional[float] = ...) -> None: ...
    FLOPS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    HARDWARE_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    OVERHEADS_FIELD_NUMBER: _ClassVar[int]
    SUSTAINED_FIELD_NUMBER: _ClassVar[int]
    flops_per_second: float
    hardware: Hardware
    links: _containers.RepeatedCompositeFieldContainer[Cluster.Link]
    memory_bytes: int
    memory_bytes_per_second: float
    overheads: Overheads
    sustained: Sustained
    def __init__(self, links: _Optional[_Iterable[_Union[Cluster.Link, _Mapping]]] = ..., flops_per_second: _Optional[float] = ..., memory_bytes_per_second: _Optional[float] = ..., memory_bytes: _Optional[int] = ..., hardware: _Optional[_Union[Hardware, _Mapping]] = ..., sustained: _Optional[_Union[Sustained, _Mapping]] = ..., overheads: _Optional[_Union[Overheads, _Mapping]] = ...) -> None: ...

class Cost(_message.Message):
    __slots__ = ["bytes_sent", "collectives", "communication_seconds", "compute_seconds", "hidden_seconds", "idle_seconds", "seconds"]
    BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVES_FIELD_NUMBER: _ClassVar[int]
    COMMUNICATION_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    bytes_sent: float
    collectives: int
    communication_seconds: float
    compute_seconds: float
    hidden_seconds: float
    idle_seconds: float
    seconds: float
    def __init__(self, seconds: _Optional[float] = ..., bytes_sent: _Optional[float] = ..., collectives: _Optional[int] = ..., communication_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ..., hidden_seconds: _Optional[float] = ..., idle_seconds: _Optional[float] = ...) -> None: ...

class Hardware(_message.Message):
    __slots__ = ["device", "devices", "devices_per_node", "flops_per_second", "memory_bytes", "memory_bytes_per_second", "network_bytes_per_second", "node_bytes_per_second"]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    DEVICES_PER_NODE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    FLOPS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    NETWORK_BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    NODE_BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    device: str
    devices: int
    devices_per_node: int
    flops_per_second: float
    memory_bytes: int
    memory_bytes_per_second: float
    network_bytes_per_second: float
    node_bytes_per_second: float
    def __init__(self, device: _Optional[str] = ..., devices: _Optional[int] = ..., devices_per_node: _Optional[int] = ..., memory_bytes: _Optional[int] = ..., memory_bytes_per_second: _Optional[float] = ..., flops_per_second: _Optional[float] = ..., node_bytes_per_second: _Optional[float] = ..., network_bytes_per_second: _Optional[float] = ...) -> None: ...

class Overheads(_message.Message):
    __slots__ = ["attention_share", "bucket_share", "contention", "launch_seconds", "optimizer_share", "update_seconds"]
    ATTENTION_SHARE_FIELD_NUMBER: _ClassVar[int]
    BUCKET_SHARE_FIELD_NUMBER: _ClassVar[int]
    CONTENTION_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_SECONDS_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_SHARE_FIELD_NUMBER: _ClassVar[int]
    UPDATE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    attention_share: float
    bucket_share: float
    contention: float
    launch_seconds: float
    optimizer_share: float
    update_seconds: float
    def __init__(self, attention_share: _Optional[float] = ..., optimizer_share: _Optional[float] = ..., launch_seconds: _Optional[float] = ..., update_seconds: _Optional[float] = ..., contention: _Optional[float] = ..., bucket_share: _Optional[float] = ...) -> None: ...

class Sustained(_message.Message):
    __slots__ = ["attention_share", "launch_seconds", "matmul_share", "memory_share", "network_share", "node_share"]
    ATTENTION_SHARE_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MATMUL_SHARE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_SHARE_FIELD_NUMBER: _ClassVar[int]
    NETWORK_SHARE_FIELD_NUMBER: _ClassVar[int]
    NODE_SHARE_FIELD_NUMBER: _ClassVar[int]
    attention_share: float
    launch_seconds: float
    matmul_share: float
    memory_share: float
    network_share: float
    node_share: float
    def __init__(self, matmul_share: _Optional[float] = ..., attention_share: _Optional[float] = ..., memory_share: _Optional[float] = ..., node_share: _Optional[float] = ..., network_share: _Optional[float] = ..., launch_seconds: _Optional[float] = ...) -> None: ...
