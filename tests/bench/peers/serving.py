"""A peer's side of its pipe. It stays alive, so that it can take turns with the server."""

import json
import sys
from collections.abc import Callable


def serve(version: str, *jobs: Callable[..., object]) -> None:
    """Prints the version, then answers each line `[job, arguments]` with a line of JSON."""
    by_name = {job.__name__: job for job in jobs}
    print(version, flush=True)
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(by_name[name](**arguments)), flush=True)
