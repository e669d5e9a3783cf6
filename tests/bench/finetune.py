"""Fine-tunes a pretrained model in mixed precision, under a plan and under FSDP2 as a control."""

import statistics
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing

from matplotlib.figure import Figure as Plot

from tests.bench.processes import fresh_server
from tests.bench.report import Figure
from tests.support.server_process import REPOSITORY_ROOT

_PLOT = REPOSITORY_ROOT / "build/finetune.png"
_RANKS = 2
_WINDOW = 20  # Steps. Each has other text, so the loss of a single one says little.


def measure(flags: Namespace) -> Iterator[Figure]:
    # The other parts need not wait for PyTorch to load.
    from tests.bench import tuning
    from tests.client.bridge.pool import Pool

    folder = tuning.download()
    with fresh_server() as server, closing(Pool(_RANKS)) as pool:
        ours = pool.run(tuning.under_plan, folder, flags.steps, server.address)[0]
        control = pool.run(tuning.under_fsdp, folder, flags.steps)[0]
        untrained = pool.run(tuning.untrained, folder, flags.steps, _WINDOW)[0]

    gaps = [100 * abs(loss / other - 1) for loss, other in zip(ours, control, strict=True)]
    basis = f"{len(gaps)} steps of {tuning.MODEL}"
    yield Figure("loss: mean gap to FSDP2's", statistics.mean(gaps), "%", "at most", 0.5, basis)
    yield Figure("loss: widest gap to FSDP2's", max(gaps), "%", "at most", 2, basis)
    last, before = statistics.mean(ours[-_WINDOW:]), statistics.mean(untrained)
    basis = f"{last:.3f} and {before:.3f}; FSDP2's is {statistics.mean(control[-_WINDOW:]):.3f}"
    yield Figure("last losses / the untrained model's", last / before, "x", "under", 0.9, basis)
    _plot(tuning.MODEL, {"FSDP2": control, "shardplan": ours})
    print(f"The plot is {_PLOT}")


def _plot(model: str, curves: Mapping[str, Sequence[float]]) -> None:
    plot = Plot(figsize=(6.4, 4.8), layout="constrained")
    losses, gaps = plot.subplots(2, sharex=True, height_ratios=(3, 1))
    for (name, curve), width in zip(curves.items(), (2.4, 0.8), strict=True):
        losses.plot(curve, linewidth=width, label=name)
    losses.set(title=f"{model} in mixed precision, on {_RANKS} CPU ranks", ylabel="Loss")
    losses.legend(frameon=False)
    gaps.axhline(0, color="0.6", linewidth=0.7)
    gaps.plot([b - a for a, b in zip(*curves.values(), strict=True)], color="0.2", linewidth=0.8)
    gaps.set(xlabel="Step", ylabel="Difference")
    plot.savefig(_PLOT, dpi=110)
