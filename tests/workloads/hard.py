"""Ordinary models that strain the search. Each has one size."""

from collections.abc import Callable

from tests.workloads.builder import Builder

_IMAGES, _CLASSES = 1024, 1000


def _conv(g: Builder, x: str, channels: int, out: int, size: int = 3, stride: int = 1) -> str:
    weight = g.weight(f"conv{len(g.inputs)}", [out, channels, size, size])
    return g.op("conv2d", x, weight, strides=[stride] * 2, paddings=[size // 2] * 2)


def _norm(g: Builder, x: str, channels: int) -> str:
    at = f"norm{len(g.inputs)}"
    running = [g.input(f"{at}.{n}", [channels], dtype="float32") for n in ("mean", "variance")]
    weights = [g.weight(f"{at}.{name}", [channels]) for name in ("scale", "bias")]
    return g.op("batch_norm", x, *running, *weights)


def _activate(g: Builder, x: str, channels: int) -> str:
    return g.op("relu", _norm(g, x, channels))


def _stem(g: Builder) -> str:
    images = g.input("images", [_IMAGES, 3, 224, 224], "d")
    x = _activate(g, _conv(g, images, 3, 64, size=7, stride=2), 64)
    return g.op("pool2d", x, kernel_size=[3, 3], strides=[2, 2], paddings=[1, 1])


def _head(g: Builder, x: str, channels: int) -> None:
    logits = g.linear("head", g.op("mean", x, axis=[2, 3]), [channels, _CLASSES], "..")
    g.cross_entropy_loss(logits, [_IMAGES])


def resnet(g: Builder) -> None:
    """ResNet-50, which has many distinct shapes."""
    x, channels = _stem(g), 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        width = 64 << stage
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            y = _activate(g, _conv(g, x, channels, width, size=1), width)
            y = _activate(g, _conv(g, y, width, width, stride=stride), width)
            y = _norm(g, _conv(g, y, width, 4 * width, size=1), 4 * width)
            if not block:
                x = _norm(g, _conv(g, x, channels, 4 * width, size=1, stride=stride), 4 * width)
            x, channels = g.op("relu", g.op("add", x, y)), 4 * width
    _head(g, x, channels)


def densenet(g: Builder) -> None:
    """DenseNet-121, where each layer reads all the earlier features of its block."""
    x, channels = _stem(g), 64
    for stage, layers in enumerate((6, 12, 24, 16)):
        features = [x]
        for layer in range(layers):
            y = g.op("concat", *features, axis=1) if layer else x
            y = _conv(g, _activate(g, y, channels), channels, 128, size=1)
            features.append(_conv(g, _activate(g, y, 128), 128, 32))
            channels += 32
        x = _activate(g, g.op("concat", *features, axis=1), channels)
        if stage < 3:
            x = _conv(g, x, channels, channels // 2, size=1)
            x = g.op("pool2d", x, kernel_size=[2, 2], strides=[2, 2], pooling_type="avg")
            channels //= 2
    _head(g, x, channels)


def rnn(g: Builder) -> None:
    """A recurrent net of 64 steps, each of which reads the same two weights."""
    shape = [4096, 4096]
    w, u, h = g.weight("w", shape, ".m"), g.weight("u", shape, ".m"), g.input("h", shape, "d")
    for step in range(64):
        fed = g.matmul(g.input(f"x{step}", shape, "d"), w)
        h = g.op("tanh", g.op("add", fed, g.matmul(h, u)))
    g.mean_loss(h)


HARD_MODELS: dict[str, Callable[[Builder], None]] = {
    model.__name__: model for model in (resnet, densenet, rnn)
}
