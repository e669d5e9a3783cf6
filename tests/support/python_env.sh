#!/usr/bin/env bash
# Creates or updates a Python environment in DIR. Does nothing if it is current.
# PYTHON_VERSION is asked of conda-forge; pip uses Debian's Python.
set -euo pipefail

if [[ $# -ne 3 ]]; then
  echo "usage: $0 DIR REQUIREMENTS PYTHON_VERSION" >&2
  exit 2
fi

env_dir=$(realpath -m "$1")
requirements=$2
python_version=$3
stamp=$env_dir/installed_requirements.txt

install_from_conda_forge() {
  local action=create packages
  [[ -d $env_dir/conda-meta ]] && action=install
  mapfile -t packages < <(sed -e '/^#/d' -e 's/^torch/pytorch-cpu/' "$requirements")
  micromamba "$action" --yes --prefix "$env_dir" --override-channels \
    --channel conda-forge "python=$python_version" "${packages[@]}" >/dev/null
}

# On Linux, PyPI's torch brings CUDA libraries along; PIP_EXTRA_INDEX_URL can name a CPU build.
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
