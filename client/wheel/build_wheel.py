"""Builds the wheel that has the Python client, the server and the CLI. `./dev wheel` runs this.

It adds the programs to the client's pure wheel, and auditwheel then adds the libraries that they
need and chooses the platform's tag.
"""

import argparse
import json
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
LAUNCHER = "_shardplan_programs"
# Each with its function in the launcher.
PROGRAMS = {"shardplan": "cli", "shardplan-server": "server"}


def run(*command: str | Path) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != 0:
        raise SystemExit(f"{done.stdout}{command[0]} exited with status {done.returncode}")


def make(scratch: Path, *command: str | Path) -> Path:
    """The one file or folder that a command makes, whose last argument is to say where."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    run(*command, folder)
    (made,) = folder.iterdir()
    return made


def pure_wheel(scratch: Path) -> Path:
    # Setuptools writes into the folder that it builds, and would reuse what it left there.
    litter = shutil.ignore_patterns("build", "*.egg-info", "__pycache__")
    source = shutil.copytree(HERE.parent / "python", scratch / "source", ignore=litter)
    return make(scratch, "pip", "wheel", "--no-deps", "--no-build-isolation", source, "--wheel-dir")


def add_programs(tree: Path, binaries: Path) -> None:
    (tree / "shardplan/_bin").mkdir()
    for name in PROGRAMS:
        run("strip", binaries / name, "-o", tree / "shardplan/_bin" / name)
    shutil.copy(HERE / f"{LAUNCHER}.py", tree)

    (info,) = tree.glob("*.dist-info")
    scripts = "".join(f"{name} = {LAUNCHER}:{function}\n" for name, function in PROGRAMS.items())
    (info / "entry_points.txt").write_text(f"[console_scripts]\n{scripts}")
    (info / "WHEEL").write_text(
        "Wheel-Version: 1.0\nGenerator: shardplan\nRoot-Is-Purelib: false\n"
        f"Tag: py3-none-linux_{platform.machine()}\n"
    )


def add_licences(tree: Path) -> None:
    """Those of the Debian packages that auditwheel took libraries from, and the texts they cite."""
    (info,) = tree.glob("*.dist-info")
    components = json.loads((info / "sboms/auditwheel.cdx.json").read_text())["components"]
    packages = [x["name"] for x in components if x["purl"].startswith("pkg:deb/")]
    if len(packages) != len(list(tree.glob("shardplan.libs/*"))):
        raise SystemExit("a bundled library is from no Debian package, so its licence is unknown")
    folder = info / "licenses"
    folder.mkdir(exist_ok=True)
    for package in set(packages):
        notice = Path("/usr/share/doc", package, "copyright").read_text()
        (folder / f"{package}.copyright").write_text(notice)
        for cited in re.findall(r"/usr/share/common-licenses/[\w.-]*\w", notice):
            shutil.copy(cited, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="the folder of the built programs")
    parser.add_argument("out", type=Path, help="the folder for the wheel")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        tree = make(scratch, "wheel", "unpack", pure_wheel(scratch), "--dest")
        add_programs(tree, arguments.binaries)
        wheel = make(scratch, "wheel", "pack", tree, "--dest-dir")
        wheel = make(scratch, "auditwheel", "repair", wheel, "--wheel-dir")
        tree = make(scratch, "wheel", "unpack", wheel, "--dest")
        add_licences(tree)
        wheel = make(scratch, "wheel", "pack", tree, "--dest-dir")

        arguments.out.mkdir(parents=True, exist_ok=True)
        for older in arguments.out.glob("shardplan-*.whl"):
            older.unlink()
        print(shutil.move(wheel, arguments.out))


if __name__ == "__main__":
    main()
