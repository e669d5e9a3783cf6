"""The casts through which a model reads its parameters."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import torch

from shardplan.torch._lowering.values import Node, Spec, Value

aten = torch.ops.aten


def add_casts(graph: torch.fx.Graph, dtypes: Mapping[str, torch.dtype]) -> None:
    """Gives placeholders these dtypes, and casts them to those in which they were traced.

    A cast goes with its first reader, so that it is in that reader's layer.
    """
    uncast = {x for x in graph.find_nodes(op="placeholder") if x.name in dtypes and "val" in x.meta}
    uncast = {x for x in uncast if x.meta["val"].dtype != dtypes[x.name]}
    for reader in list(graph.nodes):
        for source in [x for x in reader.all_input_nodes if x in uncast]:
            uncast.remove(source)
            seen = source.meta["val"]
            with graph.inserting_before(reader):
                cast = graph.call_function(aten._to_copy.default, (source,), {"dtype": seen.dtype})
            source.replace_all_uses_with(cast, lambda user, cast=cast: user is not cast)
            cast.meta = {x: reader.meta[x] for x in ("module", "checkpoint") if x in reader.meta}
            cast.meta["val"], source.meta["val"] = seen, seen.to(dtypes[source.name])


def fold_casts(
    nodes: Sequence[Node], parameters: Collection[Value], outputs: Collection[Value | None]
) -> tuple[list[Node], list[Value]]:
    """Gives a parameter that is read only through casts to one narrower dtype that dtype itself.

    The server then knows it for a weight with a master copy, and may hold it gathered across
    microbatches. Returns the remaining nodes, and the parameters that were changed.
    """
    readers: dict[Value | None, list[Node]] = defaultdict(list)
    for node in nodes:
        for operand in node.inputs:
            readers[operand].append(node)
    folded: dict[Value | None, Value] = {}
    for parameter in parameters:
        casts = [x.outputs[0] if x.op == "cast" else None for x in readers[parameter]]
        dtypes = {x and x.dtype for x in casts}
        if len(dtypes) != 1 or any(x in outputs for x in (parameter, *casts)):
            continue
        (dtype,) = dtypes
        if dtype and dtype.is_floating_point and 1 < dtype.itemsize < parameter.dtype.itemsize:
            parameter.spec = Spec(parameter.shape, dtype)
            folded |= dict.fromkeys(casts, parameter)
    remaining = [x for x in nodes if x.op != "cast" or x.outputs[0] not in folded]
    for node in remaining:
        node.inputs = [folded.get(x, x) for x in node.inputs]
    return remaining, list(dict.fromkeys(folded.values()))
