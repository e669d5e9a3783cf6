from shardplan.v1 import catalog_pb2 as _catalog_pb2
from shardplan.v1 import graph_pb2 as _graph_pb2
from shardplan.v1 import inference_pb2 as _inference_pb2
from shardplan.v1 import job_pb2 as _job_pb2
from shardplan.v1 import reshard_pb2 as _reshard_pb2
from shardplan.v1 import shards_pb2 as _shards_pb2
from google.protobuf import descriptor as _descriptor
from typing import ClassVar as _ClassVar

DESCRIPTOR: _descriptor.FileDescriptor
