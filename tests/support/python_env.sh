#!/usr/bin/env bash
# Creates or updates, in DIR, the environment that the Python tests and linters run in.
# Does nothing if it is current.
set -euo pipefail

if [[ $# -ne 1 ]]; then
  echo "usage: $0 DIR" >&2
  exit 2
fi

env_dir=$(realpath -m "$1")
requirements=$(dirname "$0")/python_requirements.txt
stamp=$env_dir/installed_requirements.txt

install_from_conda_forge() {
  local action=create packages
  [[ -d $env_dir/conda-meta ]] && action=install
  mapfile -t packages < <(sed -e '/^#/d' -e 's/^torch$/pytorch-cpu/' "$requirements")
  micromamba "$action" --yes --quiet --prefix "$env_dir" --override-channels \
    --channel conda-forge python=3.12 "${packages[@]}"
}

# Untried: this branch was written where pip's index was out of reach. On Linux that index's torch
# brings CUDA libraries along; pip's own PIP_EXTRA_INDEX_URL can point it at a CPU build.
install_with_pip() {
  /usr/bin/python3 -m venv "$env_dir" # Needs Debian's python3-venv.
  "$env_dir/bin/python" -m pip install --quiet --upgrade --requirement "$requirements"
}

if cmp --silent "$requirements" "$stamp"; then
  exit 0
fi

echo "Installing the Python environment in $env_dir" >&2
# An environment stays with the installer that made it.
if command -v micromamba >/dev/null && [[ ! -f $env_dir/pyvenv.cfg ]]; then
  install_from_conda_forge
else
  install_with_pip
fi
cp "$requirements" "$stamp"
