#!/usr/bin/env bash
# Makes a minimal Debian 12 from apt's mirror, as a tar file. Does nothing if that file exists.
set -euo pipefail

if [[ $# -lt 1 ]] || ((EUID != 0)); then
  echo "usage, as root: $0 FILE.tar [PACKAGE...]" >&2
  exit 2
fi
[[ ! -e $1 ]] || exit 0

# shellcheck disable=SC2016 # apt expands the format.
mapfile -t mirrors < <(
  apt-get indextargets --format '$(REPO_URI)' 'Release: bookworm' 'Origin: Debian'
)
packages=("${@:2}")
mmdebstrap --quiet --variant=apt --format=tar "${packages[@]/#/--include=}" \
  bookworm "$1.part" "${mirrors[0]}"
mv "$1.part" "$1"
