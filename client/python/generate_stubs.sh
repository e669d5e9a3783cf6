#!/usr/bin/env bash
# Regenerates the protobuf and gRPC stubs, in place or under the directory given.
#
# Debian's protoc is named by its full path: stubs from a newer one, such as a Python environment
# may put first on PATH, refuse to load on older protobuf runtimes.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
out=$(realpath "${1:-$here}")
cd "$here/../../proto"

rm -f "$out"/shardplan/v1/*_pb2.py "$out"/shardplan/v1/*_pb2.pyi "$out"/shardplan/v1/*_pb2_grpc.py
/usr/bin/protoc -I. --python_out="$out" --pyi_out="$out" shardplan/v1/*.proto
/usr/bin/protoc -I. --plugin=protoc-gen-grpc_python=/usr/bin/grpc_python_plugin \
  --grpc_python_out="$out" shardplan/v1/service.proto
