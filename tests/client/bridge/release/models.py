"""The models whose plans release 0.1.0 wrote. A change to them would void those files."""

from unittest import mock

import torch
from torch import nn
from torch.nn import functional

from shardplan import CustomRule
from tests.client.bridge.training import adamw, loss_of
from tests.client.bridge.zoo import Case

SAVED_STEPS = 3

# Dropout is planned and draws its numbers, but drops nothing, so one process gives the same loss.
_RATE = 1e-12
_WIDTH, _HEADS, _VOCABULARY, _LENGTH = 16, 2, 24, 6


class _Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(_WIDTH), nn.Dropout(_RATE)
        self.qkv = nn.Linear(_WIDTH, 3 * _WIDTH, bias=False)
        self.up, self.down = nn.Linear(_WIDTH, 32), nn.Linear(32, _WIDTH, bias=False)

    def forward(self, x):
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (_HEADS, -1)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2)
        return x + self.dropout(self.down(functional.gelu(self.up(x))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = (nn.Embedding(n, _WIDTH) for n in (_VOCABULARY, _LENGTH))
        self.layers = nn.Sequential(_Layer(), _Layer())
        self.head = nn.Linear(_WIDTH, _VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(_LENGTH, device=ids.device))
        logits = self.head(self.layers(x) / _WIDTH)
        loss = functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
        return {"loss": loss, "logits": logits}


class RunningSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dim):
        ctx.dim = dim
        return x.cumsum(dim)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.flip(ctx.dim).cumsum(ctx.dim).flip(ctx.dim), None


class Custom(nn.Module):
    """Has an op with the user's rule, one with a lowering's own rule, and one without any."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.dim = nn.Linear(8, 8), nn.Linear(8, 8), 1

    def forward(self, x):
        summed = RunningSum.apply(self.first(x), self.dim).tanh()
        gate = self.second(x).sigmoid().cumprod(1)
        return ((summed @ summed) * gate).kthvalue(2).values.square().mean()


def _ids():
    return (torch.randint(_VOCABULARY, (4, _LENGTH)),), {}


def _square():
    return (torch.randn(8, 8),), {}


CASES = {"transformer": Case(Transformer, _ids), "custom": Case(Custom, _square)}
OPTIONS = {
    "transformer": {"pins": {"*.up.weight": [1, 0], "tokens.weight": [0, None]}},
    "custom": {
        "custom_rules": [CustomRule("RunningSum", "a b -> a b", whole=["b"])],
        "replicate_unsupported": True,
        "pins": {"x": [0, None]},
    },
}


def train_steps(model, name, steps, optimizer=None):
    optimizer, losses = optimizer or adamw(model), []
    for step in steps:
        loss = loss_of(model, CASES[name], step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def dropout_seeds(model):
    """What this rank's generator is seeded with for each dropout of one call of the transformer."""
    seeds, dropout = [], torch.native_dropout

    def recording(x, *args):
        seeds.append(str((torch.cuda if x.is_cuda else torch).initial_seed()))
        return dropout(x, *args)

    with mock.patch.object(torch, "native_dropout", recording), torch.no_grad():
        loss_of(model, CASES["transformer"])
    return seeds
