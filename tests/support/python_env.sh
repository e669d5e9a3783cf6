#!/usr/bin/env bash
# Makes build/NAME a Python environment that has REQUIREMENTS. Does nothing if it is current.
# PyTorch is several GB, so the environment lives in the user's cache, where clones share it.
set -euo pipefail

if [[ $# -ne 2 ]]; then
  echo "usage: $0 NAME REQUIREMENTS" >&2
  exit 2
fi

environment=${XDG_CACHE_HOME:-$HOME/.cache}/shardplan/$1
link=$(dirname "$0")/../../build/$1
requirements=$2
stamp=$environment/installed_requirements.txt

mkdir -p "$environment" "$(dirname "$link")"
exec {lock}<"$environment"
flock "$lock"

if ! cmp --silent "$requirements" "$stamp"; then
  echo "Installing the Python environment in $environment" >&2
  /usr/bin/python3 -m venv "$environment" # Needs Debian's python3-venv.
  "$environment/bin/python" -m pip install --quiet --no-cache-dir --requirement "$requirements"
  cp "$requirements" "$stamp"
fi
if [[ ! $link -ef $environment ]]; then
  rm -rf "$link"
  ln -s "$environment" "$link"
fi
