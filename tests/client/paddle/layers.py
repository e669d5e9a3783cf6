"""Layers as Paddle's users write them. `MODELS` has makers of layers and of their batches."""

import paddle
import paddle.nn.functional as F
from paddle import nn

VOCABULARY, WIDTH, HEADS, LENGTH = 32, 16, 4, 8


def rows(count=8):
    return paddle.randn([count, WIDTH]), paddle.randn([count, 4])


def tokens(count=4, vocabulary=VOCABULARY):
    return tuple(paddle.randint(vocabulary, shape=[2, count, LENGTH]).unbind())


def images(count=8):
    return paddle.randn([count, 4, 8, 8]), paddle.randint(4, shape=[count])


class Mlp(nn.Layer):
    def __init__(self, hidden=32):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, 4)

    def forward(self, x, y):
        return F.mse_loss(self.down(F.relu(self.up(x))), y)


class Encoder(nn.Layer):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH, padding_idx=19)
        block = nn.TransformerEncoderLayer(WIDTH, HEADS, 32, dropout, "gelu")
        self.encoder, self.head = nn.TransformerEncoder(block, 2), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids, labels):
        mask = (ids != 0).unsqueeze([1, 2])
        return F.cross_entropy(self.head(self.encoder(self.embed(ids), mask)), labels)


class Gpt(nn.Layer):
    """Its head is tied to its table, its positions are frozen, and its loss ignores some labels."""

    def __init__(self, vocabulary=VOCABULARY):
        super().__init__()
        self.embed, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.positions.weight.stop_gradient = True
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))
        self.register_buffer("causal", paddle.tril(paddle.ones([LENGTH, LENGTH])))
        self.table = self.embed.weight

    def forward(self, ids, labels):
        batch, length = paddle.shape(ids)
        x = self.embed(ids) + self.positions(paddle.arange(length))
        q, k, v = (
            part.reshape([batch, length, HEADS, -1]).transpose([0, 2, 1, 3])
            for part in self.qkv(self.norm(x)).split(3, axis=-1)
        )
        scores = (q @ k.transpose([0, 1, 3, 2])) * q.shape[-1] ** -0.5
        scores = scores.masked_fill(self.causal[:length, :length] == 0, float("-inf"))
        x = x + (F.softmax(scores) @ v).transpose([0, 2, 1, 3]).flatten(2)
        logits = paddle.matmul(x + self.mlp(x), self.table, transpose_y=True)
        labels = paddle.where(labels < 12, paddle.zeros_like(labels), labels)
        loss = F.cross_entropy(logits[:, :-1], labels[:, 1:], ignore_index=0)
        return {"loss": loss, "logits": logits, "best": logits.argmax(-1)}


class RmsNorm(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([WIDTH], default_initializer=nn.initializer.Normal(1))

    def forward(self, x):
        return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


class LlamaBlock(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = RmsNorm(), RmsNorm()
        sizes = {"q": (16, 16), "k": (16, 8), "v": (16, 8), "o": (16, 16)}
        for name, size in (sizes | {"gate": (16, 32), "up": (16, 32), "down": (32, 16)}).items():
            self.add_sublayer(name, nn.Linear(*size, bias_attr=False))

    def forward(self, x, cos, sin):
        def rotated(x):
            return x * cos + paddle.concat([-x[..., 2:], x[..., :2]], -1) * sin

        def repeated(x):
            return x.unsqueeze(3).expand([-1, -1, -1, 2, -1]).flatten(2, 3)

        h = self.first(x)
        q, k, v = (linear(h).reshape([0, 0, -1, 4]) for linear in (self.q, self.k, self.v))
        q, k, v = rotated(q), repeated(rotated(k)), repeated(v)
        x = x + self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).flatten(2))
        h = self.second(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCABULARY, WIDTH), RmsNorm()
        self.layers = nn.LayerList([LlamaBlock(), LlamaBlock()])
        self.head = nn.Linear(WIDTH, VOCABULARY, bias_attr=False)

    def forward(self, ids, labels):
        rates = 100.0 ** -(paddle.arange(0, 4, 2, dtype="float32") / 4)
        angles = paddle.outer(paddle.arange(ids.shape[1], dtype="float32"), rates)
        angles = paddle.concat([angles, angles], -1)[None, :, None]
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, angles.cos(), angles.sin())
        logits = self.head(self.norm(x)).reshape([-1, VOCABULARY])
        return F.cross_entropy(logits, labels.flatten())


class Cnn(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2D(4, 8, 3, padding=1), nn.BatchNorm2D(8), nn.ReLU(), nn.MaxPool2D(2)),
            *(nn.Conv2D(8, 16, 3, groups=4), nn.GroupNorm(4, 16), nn.AdaptiveAvgPool2D(1)),
            *(nn.Flatten(), nn.Linear(16, 4)),
        )

    def forward(self, x, labels):
        return nn.CrossEntropyLoss()(self.body(x), labels)


class Odd(Mlp):
    """Stops gradients, keeps state from call to call, and has a parameter that it never reads."""

    def __init__(self):
        super().__init__()
        self.unused, self.mask = nn.Linear(4, 4), None
        self.register_buffer("last", paddle.zeros([32]))
        self.register_buffer("calls", paddle.zeros([2]))

    def forward(self, x, y):
        if self.mask is None:
            self.mask = paddle.arange(32).astype("float32") / 32
        h = self.up(x) * self.mask
        with paddle.no_grad():
            scale = h.abs().max()
        before, self.last = self.last, h.mean(0).detach()
        paddle.assign(self.calls + 1, self.calls)
        h = h * h / scale + before + h.detach() * self.calls[0] + h.max(0) + h.amin(1, True)
        gram = paddle.einsum("ij,kj->ik", h, h) + h @ h.T
        penalty = sum(weight.square().sum() for weight in self.up.parameters())
        return F.smooth_l1_loss(self.down(h).flip(1), y) + 1e-3 * (gram.mean() + penalty)


class Around(nn.Layer):
    """Calls a function with itself, the result of a linear layer, and its other arguments."""

    def __init__(self, function):
        super().__init__()
        self.linear, self.function, self.kept = nn.Linear(WIDTH, WIDTH), function, []
        self.register_buffer("mean", paddle.zeros([WIDTH]))

    def forward(self, x, *more):
        return self.function(self, self.linear(x), *more)


MODELS = {
    "mlp": (Mlp, rows),
    "encoder": (Encoder, tokens),
    "gpt": (Gpt, tokens),
    "llama": (Llama, tokens),
    "cnn": (Cnn, images),
    "odd": (Odd, rows),
    "uneven": (lambda: Gpt(vocabulary=31), lambda: tokens(3, vocabulary=31)),
}
