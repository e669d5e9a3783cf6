"""Runs every *.jsonl file of a folder: `python -m tests.soundness.conformance DIR`."""

import argparse
import json
import sys
from pathlib import Path

from tests.soundness.conformance.cases import CaseFailedError, run_case
from tests.soundness.simulator.server import connect
from tests.support.server_process import running_server


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tests.soundness.conformance", description=__doc__
    )
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args(arguments).folder
    files = sorted(folder.glob("*.jsonl"))
    if not files:
        parser.error(f"{folder} holds no *.jsonl file")

    passed = failed = 0
    with running_server() as address, connect(address) as server:
        for path in files:
            cases = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
            outcomes = []
            for case in cases:
                try:
                    outcomes.append(run_case(server, case))
                except CaseFailedError as error:
                    print(f"FAILED {path.name}: {case['name']}: {error}", flush=True)
            passed += len(outcomes)
            failed += len(cases) - len(outcomes)
            counts = "".join(f", {outcomes.count(o)} {o}" for o in sorted(set(outcomes)))
            print(f"{path.name}: {len(cases)} cases{counts}", flush=True)
    print(f"{passed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
