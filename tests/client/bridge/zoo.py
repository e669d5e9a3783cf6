"""Small, unmodified models, each with a batch. Every process builds the same ones."""

import dataclasses
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional
from transformers import (
    BertConfig,
    BertForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    ViTConfig,
    ViTForImageClassification,
)

_IGNORED = -100
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
}
_DECODER = _SIZES | {"vocab_size": 64, "num_key_value_heads": 2, "use_cache": False}


@dataclasses.dataclass(frozen=True)
class Case:
    """`divides`: whether four processes can cut all of its large dims evenly."""

    make_model: Callable[[], nn.Module]
    make_batch: Callable[[], tuple[tuple, dict]]
    divides: bool = True

    def model(self, seed=0):
        torch.manual_seed(seed)
        return self.make_model()

    def batch(self, step=0):
        torch.manual_seed(1000 + step)
        return self.make_batch()

    def build(self):
        return self.model(), *self.batch()


def slow_cluster(mesh_shape, memory_bytes=0):
    """Kernels are so slow here, and collectives start so quickly, that tiny models are cut."""
    return {
        "links": [{"bytes_per_second": 1e9, "latency_seconds": 1e-8}] * len(mesh_shape),
        "flops_per_second": 1e9,
        "memory_bytes_per_second": 1e9,
        "memory_bytes": memory_bytes,
    }


class Mlp(nn.Module):
    def __init__(self, features=16, hidden=64, classes=8, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(features, hidden),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Linear(hidden, hidden),
            nn.ReLU(),
            nn.Linear(hidden, classes),
        )

    def forward(self, x, labels):
        return functional.cross_entropy(self.layers(x), labels)


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(8, 16, 3, padding=1),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(16, 8),
        )

    def forward(self, images, labels):
        return functional.cross_entropy(self.layers(images), labels)


def llama(**changes):
    return LlamaForCausalLM(LlamaConfig(**_DECODER | changes))


def gpt2(**changes):
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"n_embd": 32, "n_head": 4, "n_layer": 1, "n_positions": 16, "vocab_size": 64}
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes | changes, **no_dropout, **tokens, use_cache=False))


def mixtral(**changes):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    return MixtralForCausalLM(MixtralConfig(**_DECODER | experts | changes))


def _bert():
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    sizes = _SIZES | {"vocab_size": 64, "max_position_embeddings": 16}
    return BertForMaskedLM(BertConfig(**sizes, **no_dropout))


def _vit():
    return ViTForImageClassification(ViTConfig(**_SIZES, image_size=8, patch_size=2, num_labels=8))


def text(batch=8, length=8, vocabulary=64):
    tokens = torch.randint(vocabulary, (batch, length))
    return (), {"input_ids": tokens, "labels": tokens}


def _masked_text():
    """Rows have different numbers of labels, so a mean of the shards' means would be wrong."""
    tokens = torch.randint(64, (8, 8))
    attended = torch.arange(8) < torch.randint(4, 9, (8, 1))
    labelled = attended & (torch.rand(8, 8) < torch.linspace(0, 1, 8)[:, None])
    labels = tokens.where(labelled, _IGNORED)
    return (), {"input_ids": tokens, "attention_mask": attended.long(), "labels": labels}


def _pixels():
    return (), {"pixel_values": torch.randn(8, 3, 8, 8), "labels": torch.randint(8, (8,))}


def labelled(*shape, classes=8):
    return (torch.randn(shape), torch.randint(classes, shape[:1])), {}


CASES = {
    "llama": Case(lambda: llama(num_hidden_layers=2), text),
    "gpt2": Case(gpt2, text),  # Tied weights.
    "mixtral": Case(mixtral, text),
    "bert": Case(_bert, _masked_text),  # Tied weights, padding and ignored labels.
    "vit": Case(_vit, _pixels),
    "mlp": Case(Mlp, lambda: labelled(16, 16)),
    "convnet": Case(ConvNet, lambda: labelled(8, 3, 8, 8)),
    "uneven_llama": Case(
        lambda: llama(vocab_size=37, intermediate_size=45), lambda: text(5, 7, 37), divides=False
    ),
    "uneven_mlp": Case(lambda: Mlp(7, 13, 3), lambda: labelled(5, 7, classes=3), divides=False),
}
