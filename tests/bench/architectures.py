"""Every text-generating model type of transformers, tiny, on two ranks against one process."""

import dataclasses
import json
import re
import textwrap
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from tests.bench.processes import fresh_server
from tests.bench.report import Figure
from tests.support.server_process import REPOSITORY_ROOT

_PAGE = REPOSITORY_ROOT / "docs/reference/pytorch-architectures.md"
_TABLES = "## Results\n"  # The rest of the page is replaced.
_RANKS = 2
_FAULTS = ("wrong", "crashed", "uncut")
_KINDS = ("right", "refused", *_FAULTS, "left out")

Verdicts = Mapping[str, Mapping[str, str]]


def measure(flags: Namespace) -> Iterator[Figure]:
    # The other parts need not wait for PyTorch to load.
    from tests.client.bridge.architectures.models import TASK_OF

    if unknown := set(flags.types or ()) - set(TASK_OF):
        raise RuntimeError(f"--types: got {min(unknown)!r}, expected a model type such as 'llama'")
    verdicts = _judged(flags.types or sorted(TASK_OF), flags.verdicts)
    if not flags.types:
        introduction = _PAGE.read_text().partition(_TABLES)[0]
        _PAGE.write_text(f"{introduction}{_TABLES}\n{_tables(verdicts, TASK_OF)}")
        print(f"The tables are in {_PAGE}")
    count = Counter(verdict["kind"] for verdict in verdicts.values())
    basis = ", ".join(f"{count[kind]} {kind}" for kind in _KINDS)
    share = 100 * count["right"] / len(verdicts)
    yield Figure("architectures: right", share, "%", "at least", 90, basis)
    for kind in _FAULTS:
        yield Figure(f"architectures: {kind}", count[kind], "", "at most", 0, "")


def _judged(names: Sequence[str], record: Path | None) -> Verdicts:
    """Those in `record` are not judged again, and the others are added to it."""
    from tests.client.bridge.architectures.verdicts import Verdict, judge
    from tests.client.bridge.pool import Pool

    known = json.loads(record.read_text()) if record and record.exists() else {}
    with fresh_server() as server, closing(Pool(_RANKS)) as pool:
        for name in (x for x in names if x not in known):
            try:
                by_rank = pool.run(judge, name, server.address)
            except (AssertionError, TimeoutError) as error:  # A rank died or hangs.
                by_rank = [Verdict("crashed", str(error))]
            verdict = next((x for x in by_rank if x.kind != "right"), by_rank[0])
            print(f"{name}: {verdict.kind}. {verdict.why}", flush=True)
            known[name] = dataclasses.asdict(verdict)
            if record:
                record.write_text(json.dumps(known, indent=1))
    return {name: known[name] for name in names}


def _tables(verdicts: Verdicts, task_of: Mapping[str, str]) -> str:
    tasks = {
        task: [name for name in verdicts if task_of[name] == task]
        for task in sorted(set(task_of.values()))
    }
    counts = [
        [task.capitalize(), str(len(names))]
        + [str(sum(verdicts[name]["kind"] == kind for name in names)) for kind in _KINDS]
        for task, names in (tasks | {"all": list(verdicts)}).items()
    ]
    parts = [_table(["Models", "Types", *(kind.capitalize() for kind in _KINDS)], counts)]
    for kind in _KINDS[1:]:
        rows = [
            [f"`{name}`", _brief(x["why"])] for name, x in verdicts.items() if x["kind"] == kind
        ]
        if rows:
            parts += [f"### {kind.capitalize()}", _table(["Type", "Error"], rows)]
    parts.append("### Right")
    for task, names in tasks.items():
        right = ", ".join(f"`{name}`" for name in names if verdicts[name]["kind"] == "right")
        parts.append(
            textwrap.fill(f"**{task.capitalize()}:** {right}", 100, break_on_hyphens=False)
        )
    return "\n\n".join(parts) + "\n"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _brief(error: str) -> str:
    """Without the advice, and without the folders of the machine that ran it."""
    cause = re.split(r", but a plan | Describe each | A plan fixes ", error)[0]
    cause = re.sub(r"/\S*/", "", cause).replace("|", r"\|").replace("`", "'")
    return f"`{textwrap.shorten(cause, 240)}`"
