from tests.simulator.conftest import server

__all__ = ["server"]
