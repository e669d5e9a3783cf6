"""Executes and prices the server's plans of whole graphs; see docs/internals/testing.md."""

# It makes the checkout's stubs importable.
import tests.soundness.simulator  # noqa: F401
