"""A short way for tests to write tensors: "4x6 [01,-] SUM(2) int64".

That is a 4 by 6 tensor whose rows are cut by mesh dims 0 and then 1, and which is a pending sum
along mesh dim 2. A scalar's shape is "()". Without a dtype it is float32.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from shardplan.v1 import inference_pb2
from tests.soundness.simulator.answer import Answer, Placed, encode_tensor
from tests.soundness.simulator.layout import Mesh, MeshDims, Placement


def placed(text: str | None) -> Placed | None:
    if text is None:
        return None
    sizes, *words = text.split()
    shape = () if sizes == "()" else tuple(map(int, sizes.split("x")))
    cuts, partial, dtype = ((),) * len(shape), [], "float32"
    for word in words:
        if word.startswith("["):
            cuts = tuple(tuple(map(int, dim.strip("-"))) for dim in word.strip("[]").split(","))
        elif pending := re.fullmatch(r"([A-Z]+)\((\d)\)", word):
            partial.append((int(pending[2]), pending[1]))
        else:
            dtype = word
    return Placed(shape, dtype, Placement(cuts, tuple(partial)))


def answer(text: str, **obligations: MeshDims) -> Answer:
    """Reads "input; input -> output; output", with "absent" for an operand that is."""
    inputs, outputs = (
        tuple(placed(None if part.strip() == "absent" else part) for part in side.split(";"))
        for side in text.split("->")
    )
    return Answer(inputs, outputs, obligations)


def request(
    op: str, mesh: Mesh, inputs: Sequence[Placed | None], attrs: Mapping[str, Any]
) -> inference_pb2.InferSpmdRequest:
    message = inference_pb2.InferSpmdRequest(op=op, process_mesh={"shape": mesh})
    message.attrs.update(attrs)
    for tensor in inputs:
        if tensor is None:
            message.inputs.add(absent=True)
        else:
            message.inputs.append(encode_tensor(tensor))
    return message
