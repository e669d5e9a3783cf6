"""A quick share of PyTorch's own samples. `./dev bench samples` runs them all."""

import json
import os
import subprocess
import sys

from tests.support.server_process import REPOSITORY_ROOT


def test_pytorchs_samples_are_right_or_refused():
    # The bridge once had these wrong. The rest are drawn with a fixed seed.
    names = [
        "fft.ifft",
        *("nn.functional.embedding", "nn.functional.pad.circular", "index_fill", "renorm", "dist"),
        *("native_layer_norm", "_native_batch_norm_legit", "torch.ops.aten._safe_softmax.default"),
        *("nn.functional.embedding_bag", "allclose", "to_sparse", "nn.MultiLabelMarginLoss"),
    ]
    done = subprocess.run(
        [sys.executable, "-m", "tests.client.bridge.sweep", *names, "--share=10", "--stride=3"],
        capture_output=True,
        text=True,
        cwd=REPOSITORY_ROOT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [row for row in rows if row["verdict"] in ("wrong", "crashed")] == []
    # Refusing everything, or cutting nothing, would pass that.
    for where in ("one process", "four ranks"):
        cut = [row.get("cut", False) for row in rows if row["where"] == where]
        assert sum(cut) > len(cut) / 3
