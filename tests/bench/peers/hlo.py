"""Counts the bytes that one process sends in a partitioned HLO program, by the cost model.

XLA gets the benefit of what its CPU backend leaves undone. All-reduces whose results are only added
count as one, an all-reduce that is only sliced counts as a reduce-scatter, and floats that were
widened on the way count at the model's own width.
"""

import itertools
import math
import re
from collections import Counter
from dataclasses import dataclass, replace

_LINE = re.compile(r" +(?:ROOT )?%(?P<name>\S+) = (?P<type>.*?) (?P<op>[a-z-]+)\((?P<rest>.*)")
_ARRAY = re.compile(r"([a-z]+)(\d*)\[([\d,]*)\]")
_MOVES_DATA = re.compile("all-|collective-|reduce-scatter|ragged-")
_KEEPS_VALUES = ("bitcast", "convert", "copy", "reshape", "transpose")


@dataclass(frozen=True)
class _Collective:
    op: str
    group: frozenset[int]  # The processes that work with the first one.
    result_elements: int
    element_bytes: int

    def bytes_sent(self) -> float:
        result_bytes, n = self.result_elements * self.element_bytes, len(self.group)
        match self.op:
            case "collective-permute":
                return result_bytes
            case "all-gather" | "all-to-all":
                return result_bytes * (n - 1) / n
            case "all-reduce":
                return 2 * result_bytes * (n - 1) / n
            case "reduce-scatter":
                return result_bytes * (n - 1)
        raise ValueError(f"cannot price {self.op}")


def bytes_sent(program: str, widest_float_bytes: int) -> float:
    lines = [line for line in map(_LINE.fullmatch, program.splitlines()) if line]
    operands = [re.findall(r"%([^\s,]+)", line["rest"].partition(")")[0]) for line in lines]
    readers = Counter(itertools.chain.from_iterable(operands))
    settled: list[_Collective] = []
    # All-reduces that may yet get cheaper, by the value that now carries their result.
    pending: dict[str, _Collective] = {}
    for line, read in zip(lines, operands, strict=True):
        op = line["op"]
        if op == "while":
            raise ValueError("cannot count what a loop sends")
        carried = [pending.pop(name) for name in read if readers[name] == 1 and name in pending]
        if (op in _KEEPS_VALUES and carried) or (op == "add" and _are_alike(carried)):
            pending[line["name"]] = carried[0]
        elif op == "dynamic-slice" and carried and _is_a_share(line, carried[0]):
            settled.append(replace(carried[0], op="reduce-scatter", result_elements=_size(line)))
        else:
            settled += carried
        if op == "all-reduce":
            pending[line["name"]] = _collective(line, widest_float_bytes)
        elif _MOVES_DATA.match(op):
            settled.append(_collective(line, widest_float_bytes))
    return sum(collective.bytes_sent() for collective in [*settled, *pending.values()])


def _are_alike(carried: list[_Collective]) -> bool:
    return len(carried) == 2 and carried[0].group == carried[1].group


def _is_a_share(line: re.Match[str], reduced: _Collective) -> bool:
    return _size(line) * len(reduced.group) == reduced.result_elements


def _size(line: re.Match[str]) -> int:
    return sum(math.prod(_integers(dims)) for _, _, dims in _ARRAY.findall(line["type"]))


def _collective(line: re.Match[str], widest_float_bytes: int) -> _Collective:
    family, bits, _ = _ARRAY.findall(line["type"])[0]
    element_bytes = int(bits) // 8 if bits else 1  # Only "pred" states no width.
    if family in ("f", "bf"):
        element_bytes = min(element_bytes, widest_float_bytes)
    group = [] if line["op"] == "collective-permute" else _first_group(line["rest"])
    return _Collective(line["op"], frozenset(group), _size(line), element_bytes)


def _first_group(attributes: str) -> list[int]:
    groups = attributes.partition("replica_groups=")[2]
    if listed := re.match(r"{{([\d,]+)}", groups):
        return _integers(listed[1])
    if counted := re.match(r"\[\d+,(\d+)\]<=(\S+)", groups):
        return _process_order(counted[2])[: int(counted[1])]
    if mesh := re.match(r"mesh\[([^]]*)\](?:, device_ids=(\S+))? {([^}:]*)}", groups):
        axes = [(name, int(size)) for name, size in re.findall(r"('[^']*')=(\d+)", mesh[1])]
        positions = _positions(
            [size for _, size in axes], [i for i, (name, _) in enumerate(axes) if name in mesh[3]]
        )
        return [_process_order(mesh[2])[at] for at in positions] if mesh[2] else positions
    raise ValueError(f"cannot read the replica groups of {attributes}")


def _process_order(text: str) -> list[int]:
    """Ids one by one, or a count that is reshaped and transposed, as in [4,8]T(1,0)."""
    if "[" not in text:
        return _integers(text)
    sizes, _, permutation = map(_integers, text.partition("T"))
    return _positions(sizes, permutation or list(range(len(sizes))))


def _positions(sizes: list[int], dims: list[int]) -> list[int]:
    """The row-major positions that walking `dims` of a grid visits, from its first corner."""
    offsets = ([i * math.prod(sizes[dim + 1 :]) for i in range(sizes[dim])] for dim in dims)
    return [sum(point) for point in itertools.product(*offsets)]


def _integers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))
