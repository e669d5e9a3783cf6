"""Rids a recorded graph of its mutations, by PyTorch's own functionalization.

Only the tensors that change, and their views, go through it. All other nodes stay as they are.
"""

import operator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node, map_arg
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _pop_mode_temporarily

from shardplan.torch._lowering import operators
from shardplan.torch._tracing.recorder import ChangesConstant, Recorder, memories_of


def functionalize(recorder: Recorder) -> dict[Node, Node]:
    """Goes within `recording`. Returns the last value of each placeholder that changes."""
    nodes = list(recorder.graph.nodes)
    changed = [x for node in nodes if (written := written_by(node)) for x in (node, *written)]
    if not changed:
        return {}
    with torch._C.DisableTorchFunction(), torch.no_grad():
        return _Functionalization(recorder, set().union(*map(memories_of, changed))).run(nodes)


def written_by(node: Node) -> list[Node]:
    """The operands that a call changes in place."""
    if not isinstance(node.target, OpOverload) or not node.target._schema.is_mutable:
        return []
    arguments = node.target._schema.arguments
    given = dict(zip((x.name for x in arguments), node.args, strict=False)) | node.kwargs
    written = [given.get(x.name) for x in arguments if x.alias_info and x.alias_info.is_write]
    return [x for x in pytree.tree_leaves(written) if isinstance(x, Node)]


class _Functionalization:
    """Runs mutations and the views that they reach again, and records what runs instead."""

    def __init__(self, recorder: Recorder, changing: set[int]) -> None:
        self._recorder, self._changing = recorder, changing
        self._wrappers: dict[Node, Any] = {}
        self._replaced: dict[Node, None] = {}

    def run(self, nodes: list[Node]) -> dict[Node, Node]:
        graph = self._recorder.graph
        for node in nodes:
            with graph.inserting_before(node):
                if written_by(node) or self._is_changing_view(node):
                    self._replace(node)
                elif any(map(self._may_differ, node.all_input_nodes)):
                    node.args, node.kwargs = map_arg((node.args, node.kwargs), self._present)
        with graph.inserting_before(nodes[-1]):
            last = {x: self._present(x) for x in nodes if x.op == "placeholder"}
        for node in reversed(self._replaced):
            graph.erase_node(node)
        return {given: value for given, value in last.items() if value is not given}

    def _is_changing_view(self, node: Node) -> bool:
        """Memory tells, since the schemas of ops such as `einsum` do not."""
        if node.target is operator.getitem:
            return node.args[0] in self._replaced
        shared = self._changing & memories_of(node)
        is_view = shared and getattr(node.target, "is_view", False)
        if is_view and node.all_input_nodes[0] in self._recorder.constants:
            raise ChangesConstant(self._recorder.constants[node.all_input_nodes[0]])
        return bool(shared) and any(shared & memories_of(x) for x in node.all_input_nodes)

    def _may_differ(self, node: Node) -> bool:
        return node in self._replaced or (
            node in self._wrappers and not self._changing.isdisjoint(memories_of(node))
        )

    def _replace(self, node: Node) -> None:
        self._replaced[node] = None
        args, kwargs = map_arg((node.args, node.kwargs), self._wrapper)
        op: Any = node.target
        with self._recorder.noting(**_notes(node)):
            torch._enable_functionalization(reapply_views=True)
            try:
                self._wrappers[node] = (op.decompose if operators.is_composite(op) else op)(
                    *args, **kwargs
                )
            finally:
                torch._disable_functionalization()  # type: ignore[no-untyped-call]

    def _wrapper(self, node: Node) -> Any:
        example = node.meta["val"]
        if node not in self._wrappers and isinstance(example, torch.Tensor):
            with _pop_mode_temporarily():
                tensor = example.detach()  # One tensor may be the result of several nodes.
            self._recorder.bind(tensor, node)
            self._wrappers[node] = torch._to_functional_tensor(tensor)
        return self._wrappers.get(node, example)

    def _present(self, node: Node) -> Node:
        """The node that has the value which `node`'s tensor has by now."""
        if not self._may_differ(node):
            return node
        with self._recorder.noting(**_notes(node)):
            torch._functionalize_sync(self._wrappers[node])
        return self._recorder.node_of(torch._from_functional_tensor(self._wrappers[node]))


def _notes(node: Node) -> dict[str, Any]:
    return {name: x for name, x in node.meta.items() if name != "val"}
