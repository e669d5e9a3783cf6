"""The count of XLA's traffic, which the plans are judged against."""

import pytest

from tests.bench.peers.hlo import bytes_sent

ROWS = "replica_groups={{0,1,2,3},{4,5,6,7}}"
COLUMNS = "replica_groups=[4,2]<=[2,4]T(1,0)"
REDUCE_A = f"%a = f32[8,8]{{1,0}} all-reduce(%x), {ROWS}, to_apply=%sum"
REDUCED = 2 * 256 * 3 / 4


def reduce_b(groups):
    return f"%b = f32[8,8]{{1,0}} all-reduce(%y), {groups}, to_apply=%sum"


ADD = "ROOT %c = f32[8,8]{1,0} add(%a, %b)"
PROGRAMS = {
    "all-reduce": ([REDUCE_A], REDUCED),
    "all-gather": ([f"%a = bf16[8,8]{{1,0}} all-gather(%x), {COLUMNS}"], 64),
    "reduce-scatter": ([f"%a = s32[2]{{0}} reduce-scatter(%x), {ROWS}"], 24),
    "all-to-all of a tuple": (
        [f"%a = (f32[2]{{0}}, f32[2]{{0}}) all-to-all(%x, %y), {COLUMNS}"],
        8,
    ),
    "permute": (["%a = pred[8]{0} collective-permute(%x), source_target_pairs={{0,1}}"], 8),
    "widened float": ([f"%a = f64[] all-reduce(%x), {COLUMNS}"], 4),
    "sum of all-reduces": ([REDUCE_A, reduce_b("replica_groups=[2,4]<=[8]"), ADD], REDUCED),
    "the same group on a mesh": (
        [REDUCE_A, reduce_b("replica_groups=mesh['i'=2,'j'=4] {'j'}"), ADD],
        REDUCED,
    ),
    "another group of that size": (
        [
            REDUCE_A,
            reduce_b("replica_groups=mesh['i'=2,'j'=4], device_ids=([4,2]T(1,0)) {'j'}"),
            ADD,
        ],
        2 * REDUCED,
    ),
    "a term that is read twice": (
        [REDUCE_A, reduce_b(ROWS), "%d = f32[8,8]{1,0} negate(%a)", ADD],
        2 * REDUCED,
    ),
    "sliced all-reduce": (
        [REDUCE_A, "%b = f32[64]{0} reshape(%a)", "%c = f32[16]{0} dynamic-slice(%b, %i)"],
        REDUCED / 2,
    ),
    "slice that is no share": ([REDUCE_A, "%c = f32[4,8]{1,0} dynamic-slice(%a, %i, %j)"], REDUCED),
}


def program(lines):
    return "ENTRY %main {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


@pytest.mark.parametrize(("lines", "expected"), PROGRAMS.values(), ids=PROGRAMS)
def test_bytes_follow_the_cost_model(lines, expected):
    assert bytes_sent(program(lines), widest_float_bytes=4) == expected


@pytest.mark.parametrize(
    "line",
    [
        "%a = f32[] while(%x), body=%step",
        f"%a = f32[] all-reduce-start(%x), {ROWS}",
        "%a = f32[] all-reduce(%x), replica_groups={}",
    ],
)
def test_what_cannot_be_counted_is_refused(line):
    with pytest.raises(ValueError, match="cannot"):
        bytes_sent(program([line]), widest_float_bytes=4)
