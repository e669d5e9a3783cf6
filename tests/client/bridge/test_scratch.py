"""The bridge's kernels hold no more beside their operands than plans count as scratch."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from shardplan.torch._lowering.expert_kernel import run_experts
from shardplan.torch._lowering.expert_routes import Routes
from shardplan.torch._lowering.experts import turns_of
from shardplan.torch._lowering.kernel import Block
from shardplan.torch._runtime.tape import Tape
from tests.client.bridge.memory import Memory
from tests.client.bridge.traces import trace
from tests.soundness.simulator import notation
from tests.soundness.simulator.calls import resolve
from tests.soundness.simulator.conftest import server
from tests.soundness.simulator.kernel_buffers import scratch_bytes

__all__ = ["server"]

TOKENS = 512


def gated(rows):
    gate, value = rows.chunk(2, -1)
    return functional.silu(gate) * value


def clamped(rows):
    """As in gpt-oss."""
    gate, value = rows[..., ::2].clamp(max=7), rows[..., 1::2].clamp(-7, 7)
    return (value + 1) * (gate * torch.sigmoid(gate * 1.702))


@pytest.mark.parametrize(
    ("dtype", "activate", "is_saved"),
    [
        ("float32", gated, True),
        ("bfloat16", gated, True),
        ("float32", gated, False),
        ("float32", clamped, True),
        ("float32", clamped, False),
    ],
)
@pytest.mark.parametrize(
    ("features", "width", "experts", "k"),
    [(64, 224, 8, 2), (128, 32, 32, 8), (256, 16, 2, 2), (16, 256, 2, 2)],
)
def test_experts_stay_within_their_scratch(
    server, dtype, activate, is_saved, features, width, experts, k
):
    """Products are not saved for routes beyond the share that the plan expects."""
    shapes = {
        "x": (TOKENS, features),
        "up": (experts, features, 2 * width),
        "down": (experts, width, features),
        "weights": (TOKENS, k),
        "reserve": (experts, TOKENS, 2 * width * k // experts),
    }
    x, up, down, weights, reserve = (f"{'x'.join(map(str, s))} {dtype}" for s in shapes.values())
    inputs = f"{x}; {up}; {down}; {TOKENS}x{k} int64; {weights}; absent; absent"
    counted = [
        scratch_bytes(resolve(op, server.rules), {}, notation.answer(text), (1,))
        for op, text in (
            ("moe_experts", f"{inputs} -> {x}; {reserve}"),
            ("moe_experts_grad", f"{inputs}; {reserve}; {x} -> {x}; {up}; {down}; {weights}"),
        )
    ]

    *operands, products = (
        torch.ones(shape, dtype=getattr(torch, dtype), requires_grad=True)
        for shape in shapes.values()
    )
    ids = (torch.arange(TOKENS * k) % experts).view(TOKENS, k)
    y_grad = torch.ones_like(operands[0])

    def measured(run):
        with Memory() as memory:
            # A view of an operand would otherwise count as new.
            held = [tensor.detach() for tensor in (*operands, ids, y_grad)]
            before = memory.now
            results = run()
        del held
        return results, memory.peak - before

    stack = Block((0, 0, 0), shapes["up"], shapes["up"])
    turns = turns_of(make_fx(activate)(torch.zeros(1, 2 * width)))

    def run():
        routes = Routes(ids, stack, None, turns)
        routes.planned *= is_saved
        return run_experts(activate, routes, *operands, None, None)

    y, peak = measured(run)
    forward = peak - y.nbytes - is_saved * products.nbytes
    gradients, peak = measured(lambda: torch.autograd.grad(y, operands, y_grad))
    backward = peak - sum(gradient.nbytes for gradient in gradients) - is_saved * products.nbytes
    assert max(forward, backward) <= counted[1]
    if activate is gated:
        assert forward <= counted[0]
    if activate is gated and is_saved:
        assert forward > counted[0] / 2
        assert backward > counted[1] / 2


class Attention(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def test_repeated_heads_are_not_kept_for_the_gradient():
    q, k, v = torch.randn(1, 8, 64, 16), torch.randn(1, 2, 64, 16), torch.randn(1, 2, 64, 16)
    mask = torch.randn(64, 64)
    (kernel,) = trace(Attention(), (q, k, v, mask), {}, training=True).kernels
    tape = Tape()
    with Memory() as memory:
        held = [tensor.detach() for tensor in (q, k, v, mask)]
        before = memory.now
        (out,) = tape.record(lambda shards: [kernel(None, *shards)], held, range(3), range(5))
    assert memory.now - before - out.nbytes < k.nbytes

    values = dict(enumerate((*held, out)))
    gradients = tape.gradients(values, {4: torch.ones_like(q)}, range(3))
    leaves = [tensor.requires_grad_() for tensor in (q, k, v)]
    whole = Attention()(*leaves, mask)
    torch.testing.assert_close(gradients, torch.autograd.grad(whole.sum(), leaves))
