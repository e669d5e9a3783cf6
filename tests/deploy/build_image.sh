#!/usr/bin/env bash
# Builds docker/Dockerfile with buildah, as the image "shardplan" in a store of its own in DIR.
# It needs root, but neither a container engine nor a registry: a minimal Debian 12, made from apt's
# mirror, stands in for the official base image.
set -euo pipefail

if [[ $# -ne 1 ]] || ((EUID != 0)); then
  echo "usage, as root: $0 DIR" >&2
  exit 2
fi

dir=$(realpath -m "$1")
readonly BASE=debian:bookworm-slim
cd "$(dirname "$0")/../.."

# These work inside another container too.
in_store() {
  BUILDAH_ISOLATION=chroot \
    buildah --root "$dir/store" --runroot "$dir/run" --storage-driver vfs "$@"
}

make_base() {
  local container
  tests/deploy/make_debian.sh "$dir/base.tar"
  container=$(in_store from scratch)
  in_store add --quiet "$container" "$dir/base.tar" /
  in_store commit --quiet --rm "$container" "$BASE"
  rm "$dir/base.tar"
}

mkdir -p "$dir"
in_store inspect --type image "$BASE" &>/dev/null || make_base
# The OCI format has no health check, so only Docker's keeps it.
in_store build --pull-never --format docker --file docker/Dockerfile --tag shardplan .
in_store rmi --prune
