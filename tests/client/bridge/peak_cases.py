"""The steps whose memory `./dev bench peaks` measures: small real ones, and large fake ones."""

import functools
from dataclasses import dataclass, field

import torch
from transformers import MixtralConfig, MixtralForCausalLM

import shardplan.torch
from tests.client.bridge import full_size, live_bytes, zoo
from tests.client.bridge.training import plan_of

_SIZES = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 384, "vocab_size": 512}
_PLANNING_SECONDS = 900


def _checkpointed_llama():
    model = zoo.llama(**_SIZES)
    model.gradient_checkpointing_enable()
    return model


def _mixtral():
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return MixtralForCausalLM(MixtralConfig(**_SIZES, **heads, use_cache=False))


_TEXT = functools.partial(zoo.text, 16, 128, 512)
_LLAMA = zoo.Case(functools.partial(zoo.llama, **_SIZES), _TEXT)
_ONE_HEAD = functools.partial(zoo.llama, **_SIZES, num_attention_heads=1, num_key_value_heads=1)


@dataclass(frozen=True)
class Small:
    """On four processes. `squeeze` is the budget's share of the peak of a plan that has none."""

    case: zoo.Case = _LLAMA
    options: dict = field(default_factory=dict)
    mesh: tuple[int, ...] = (2, 2)
    mixed: bool = True
    squeeze: float | None = None

    def plan(self, client):
        ask = functools.partial(plan_of, client, self.case, self.mesh, **self.options)
        with live_bytes.autocast(self.mixed):
            plan = ask()
            if self.squeeze:
                plan = ask(memory_bytes=int(self.squeeze * plan.peak_memory_bytes))
        return plan

    def measure(self, client, pool):
        plan = self.plan(client)
        return plan, max(pool.run(live_bytes.real_peak, self.case, plan, self.mixed))


_PLAIN = {"overlap": False}
SMALL = {
    "float32": Small(options=_PLAIN, mixed=False),
    "autocast": Small(options=_PLAIN),
    "few tokens": Small(zoo.Case(_LLAMA.make_model, functools.partial(zoo.text, 4, 16)), _PLAIN),
    "overlap": Small(),
    "recomputation": Small(squeeze=0.7),
    "checkpointing": Small(zoo.Case(_checkpointed_llama, _TEXT)),
    "microbatches": Small(options={"microbatches": 2}),
    "pipeline": Small(options={"microbatches": 4, "pipeline": 0}),
    "cut queries": Small(zoo.Case(_ONE_HEAD, functools.partial(zoo.text, 1, 1024, 512)), mesh=(4,)),
    "routed tokens": Small(
        zoo.Case(_mixtral, _TEXT), {"pins": {"*.experts.*": [0, None, None]}}, mesh=(4,)
    ),
}


@dataclass(frozen=True)
class Large:
    """On H100s, with float32 weights. More than two microbatches would hold no more."""

    model: str
    layers: int
    mesh: tuple[int, ...]
    batch: tuple[int, int]
    options: dict
    budget_bytes: int = 0  # The device's.

    def measure(self, client):
        """The mesh's first process has the largest shards."""
        model = full_size.model_on_meta(self.model, self.layers, torch.float32)
        tokens = torch.empty(self.batch, dtype=torch.int64, device="meta")
        batch = {"input_ids": tokens, "labels": tokens}
        with live_bytes.fake_mesh(self.mesh) as mesh:
            with live_bytes.autocast():
                plan = shardplan.torch.plan(
                    *(client, model, (), batch),
                    mesh=mesh,
                    training=True,
                    cluster={"hardware": {"device": "h100"}, "memory_bytes": self.budget_bytes},
                    timeout_seconds=_PLANNING_SECONDS,
                    **self.options,
                )
            return plan, live_bytes.fake_peak(model, batch, plan, mesh)


_ACCUMULATING = {"microbatches": 2}
# The Llamas are "llama-70b" and "llama-8b-long" of tests/workloads/jobs.py.
LARGE = {
    full_size.LLAMA_70B: Large(full_size.LLAMA_70B, 80, (8, 8), (16, 8192), _ACCUMULATING),
    full_size.MIXTRAL: Large(full_size.MIXTRAL, 32, (4, 8), (64, 4096), _ACCUMULATING),
    "128k tokens": Large(full_size.LLAMA, 32, (8,), (1, 131072), {}),
}
