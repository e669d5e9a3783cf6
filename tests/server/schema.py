"""A schema as lines, each of which is a promise to clients and to stored files.

`python -m tests.server.schema PROTO_DIR` prints them. release_schema.txt has those of 0.1.0.
"""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
)


def promises(proto_dir: Path) -> list[str]:
    files = sorted(str(path.relative_to(proto_dir)) for path in proto_dir.rglob("*.proto"))
    command = ["protoc", "--descriptor_set_out=/dev/stdout", *files]
    schema = FileDescriptorSet.FromString(subprocess.check_output(command, cwd=proto_dir))
    return sorted(line for file in schema.file for line in _of_file(file))


def _of_file(file: FileDescriptorProto) -> Iterator[str]:
    for service in file.service:
        for rpc in service.method:
            sent, replied = "stream " * rpc.client_streaming, "stream " * rpc.server_streaming
            name = f"{file.package}.{service.name}/{rpc.name}"
            yield f"{name}({sent}{rpc.input_type}) -> {replied}{rpc.output_type}"
    yield from _of_types(file.package, file.message_type, file)


def _of_types(scope: str, messages, owner: FileDescriptorProto | DescriptorProto) -> Iterator[str]:
    for enum in owner.enum_type:
        yield from (f"{scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        for field in message.field:
            kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)
            if field.label == field.LABEL_REPEATED:
                kind += " repeated"
            elif field.proto3_optional:
                kind += " optional"
            elif field.HasField("oneof_index"):
                kind += f" in {message.oneof_decl[field.oneof_index].name}"
            yield f"{name}.{field.name} = {field.number}: {kind}"
        yield from _of_types(name, message.nested_type, message)


if __name__ == "__main__":
    print(*promises(Path(sys.argv[1])), sep="\n")
