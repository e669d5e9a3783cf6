#!/usr/bin/env bash
# Makes build/NAME a Python environment that has REQUIREMENTS. Does nothing if it is current.
# It also sees the packages of the environment BASE, if one is named.
# PyTorch is several GB, so the environment lives in the user's cache, where clones share it.
set -euo pipefail

if [[ $# -lt 2 || $# -gt 3 ]]; then
  echo "usage: $0 NAME REQUIREMENTS [BASE]" >&2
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
  if [[ $# -eq 3 ]]; then
    packages=$(cd "$environment" && echo lib/python3*/site-packages)
    echo "$(dirname "$environment")/$3/$packages" >"$environment/$packages/base.pth"
  fi
  "$environment/bin/python" -m pip install --quiet --no-cache-dir --requirement "$requirements"
  cp "$requirements" "$stamp"
fi
if [[ ! $link -ef $environment ]]; then
  rm -rf "$link"
  ln -s "$environment" "$link"
fi
