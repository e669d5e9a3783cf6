"""Runs a folder of cases against the real server; see docs/internals/testing.md."""

import tests.soundness.simulator  # noqa: F401 (puts the checkout's stubs on the path)
