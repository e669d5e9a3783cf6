"""Small models, each of which calls one family of layers in many ways and returns every result."""

import torch
from torch import nn
from torch.nn import functional as f
from transformers import GptOssConfig, MixtralConfig
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.llama.modeling_llama import LlamaRMSNorm, repeat_kv, rotate_half
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm


class Calls(nn.Module):
    """Its attributes are modules, trained tensors of the shapes given, and fixed tensors."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, torch.Tensor):
                self.register_buffer(name, part)
            else:
                setattr(
                    self, name, nn.Parameter(torch.empty(part)) if type(part) is tuple else part
                )
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self):
        return self.function(self)


def each_on(shape, *layers):
    return Calls(
        lambda m: [layer(m.x) for layer in m.layers], x=shape, layers=nn.ModuleList(layers)
    )


def attention():
    def calls(m):
        attend = f.scaled_dot_product_attention
        k, v = repeat_kv(m.k, 2), repeat_kv(m.v, 2)
        return [
            attend(m.q, k, v, torch.ones(5, 5, dtype=torch.bool).tril()),
            attend(m.q, k, v, m.padding, scale=0.3),
            attend(m.q, m.k, m.v, m.bias, enable_gqa=True),
            attend(m.q, m.k[:, :1], m.v[:, :1, :, :2], is_causal=True),
            attend(m.q, k[:1], v[:1]),
            attend(m.q, m.k, m.v, dropout_p=0.5, enable_gqa=True),
            attend(m.q[0], k[0, :, :3], v[0, :, :3], is_causal=True),
            # These repeat the heads in another order than grouped attention does.
            attend(m.q, m.k.repeat(1, 2, 1, 1), m.v.repeat(1, 2, 1, 1)),
        ]

    padding = torch.arange(5) <= torch.arange(5).view(5, 1, 1, 1)
    keys = (5, 4, 5, 4)
    return Calls(calls, q=(5, 8, 5, 4), k=keys, v=keys, bias=(8, 5, 5), padding=padding)


def rotary():
    def calls(m):
        cos, sin = m.angles.cos(), m.angles.sin()
        return [
            m.x * cos + rotate_half(m.x) * sin,
            m.x * m.learned.cos() + rotate_half(m.x) * m.learned.sin(),
            m.x * cos - rotate_half(m.x) * sin,
            m.x * cos + torch.cat((m.x[..., 2:], -m.x[..., :2]), -1) * sin,
        ]

    return Calls(calls, x=(5, 2, 6, 4), learned=(6, 4), angles=torch.randn(5, 1, 6, 4))


def rms_norms():
    kinds = (LlamaRMSNorm, GemmaRMSNorm, Olmo2RMSNorm, T5LayerNorm, nn.RMSNorm)
    return each_on((5, 2, 6), *(kind(6) for kind in kinds))


def norms():
    return each_on(
        (5, 8, 3, 2),
        nn.LayerNorm([3, 2]),
        nn.LayerNorm(2, elementwise_affine=False, eps=0.1),
        nn.GroupNorm(4, 8),
        nn.InstanceNorm2d(8, affine=True),
        nn.InstanceNorm2d(8, track_running_stats=True).eval(),
        nn.BatchNorm2d(8),
        nn.BatchNorm2d(8).eval(),
        nn.BatchNorm2d(8, affine=False, track_running_stats=False),
    )


def losses():
    def calls(m):
        return [
            f.cross_entropy(m.x, m.labels),
            f.cross_entropy(m.x, m.labels, m.weight),
            f.cross_entropy(m.x, m.labels.clamp(min=0), ignore_index=2, reduction="none"),
            f.cross_entropy(m.x, m.labels, m.weight, label_smoothing=0.2),
            f.cross_entropy(m.x, m.soft.softmax(1), m.weight, label_smoothing=0.1),
            f.cross_entropy(m.maps, m.pixels, m.weight, reduction="sum"),
            f.cross_entropy(m.x[0], m.labels[0]),
            f.nll_loss(m.x, m.labels, m.weight),
            f.nll_loss(m.maps, m.pixels, reduction="none"),
        ]

    return Calls(
        calls,
        x=(5, 6),
        soft=(5, 6),
        maps=(5, 6, 2, 3),
        labels=torch.tensor([2, -100, 5, -100, 0]),
        pixels=torch.randint(6, (5, 2, 3)),
        weight=torch.rand(6) + 0.5,
    )


def rows():
    return each_on(
        (5, 4, 7),
        nn.Conv1d(4, 8, 3, stride=2, padding=1),
        nn.ConvTranspose1d(4, 4, 2, stride=2, output_padding=1, groups=4),
        nn.MaxPool1d(2, ceil_mode=True),
        nn.AdaptiveAvgPool1d(3),
        nn.AvgPool2d(2),  # One image without a batch.
        nn.Upsample(scale_factor=1.5, mode="linear"),
    )


def images():
    return each_on(
        (5, 4, 5, 6),
        nn.Conv2d(4, 8, (2, 3), padding="same", dilation=(1, 2)),
        nn.Conv2d(4, 8, 3, groups=4, bias=False),
        nn.ConvTranspose2d(4, 8, 3, stride=2, padding=1, output_padding=1),
        nn.MaxPool2d(3, stride=2, padding=1, ceil_mode=True),
        nn.AvgPool2d(2, padding=1, ceil_mode=True, count_include_pad=False),
        nn.AdaptiveAvgPool2d((2, 4)),
        nn.AdaptiveMaxPool2d(2),
        nn.Upsample(scale_factor=2),
        nn.Upsample((3, 8), mode="bicubic", align_corners=True),
    )


def volumes():
    return each_on(
        (2, 4, 3, 4, 3),
        nn.Conv3d(4, 4, 2),
        nn.ConvTranspose3d(4, 4, 2, stride=2),
        nn.MaxPool3d(2, dilation=(1, 2, 1)),
        nn.AvgPool3d(2),
        nn.Upsample(scale_factor=2, mode="trilinear"),
    )


class _DoubledExperts(MixtralExperts):
    def forward(self, *args):
        return 2 * super().forward(*args)


def experts():
    """One of five experts gets no token. GPT-OSS's have biases, and interleave their gates."""
    sizes = {"hidden_size": 6, "intermediate_size": 4, "num_local_experts": 5}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "experts_implementation": "eager"}
    return Calls(
        lambda m: [block(m.x, m.routes, m.weights) for block in m.blocks],
        x=(5, 6),
        weights=(5, 2),
        routes=torch.tensor([[0, 1], [4, 0], [1, 4], [3, 0], [0, 4]]),
        blocks=nn.ModuleList(
            [_DoubledExperts(MixtralConfig(**sizes)), GptOssExperts(GptOssConfig(**sizes))]
        ),
    )


FAMILIES = (attention, rotary, rms_norms, norms, losses, rows, images, volumes, experts)
