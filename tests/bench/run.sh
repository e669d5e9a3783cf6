#!/usr/bin/env bash
# Runs the programs of the CMake target `bench`. Flags that start with --benchmark_ go to
# core_bench, and the rest to service_bench.
set -euo pipefail

if (($# < 2)); then
  echo "usage: $0 BUILD_DIR PYTHON [FLAG...]" >&2
  exit 2
fi
programs=$1/tests
core_flags=()
service_flags=("--python=$2")
for flag in "${@:3}"; do
  case $flag in
    --help) exec "$programs/service_bench" --help ;;
    --benchmark_*) core_flags+=("$flag") ;;
    *) service_flags+=("$flag") ;;
  esac
done

"$programs/core_bench" "${core_flags[@]}"
"$programs/service_bench" "${service_flags[@]}"
