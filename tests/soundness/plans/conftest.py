from tests.soundness.simulator.conftest import server

__all__ = ["server"]
