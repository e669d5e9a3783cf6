"""Executes the server's answers with PyTorch's kernels; see docs/internals/testing.md."""

import sys
from pathlib import Path

import torch

# `python -m` has no pytest.ini to find the checkout's stubs for it.
_CLIENT_DIR = str(Path(__file__).resolve().parents[3] / "client" / "python")
if _CLIENT_DIR not in sys.path:
    sys.path.insert(0, _CLIENT_DIR)

# Tiny tensors gain nothing from threads, and writes to repeated indices need a fixed order.
torch.set_num_threads(1)
