#!/usr/bin/env bash
# Builds fuzz targets and runs them one after another, up to the first finding.
set -euo pipefail
cd "$(dirname "$0")/../.."

readonly ALL=(cli_text rule_text tensor_calls op_calls plan_graph plan_job)

refuse() {
  echo "got '$1'; usage: ./dev fuzz [TARGET...] [--seconds N], with any of ${ALL[*]}" >&2
  exit 2
}

seconds=600
targets=()
while (($#)); do
  case $1 in
    --seconds=*) seconds=${1#*=} ;;
    --seconds) seconds=${2:-} && shift $(($# > 1)) ;;
    *)
      [[ $1 =~ ^[a-z_]+$ && " ${ALL[*]} " == *" $1 "* ]] || refuse "$1"
      targets+=("$1")
      ;;
  esac
  shift
done
[[ $seconds =~ ^[1-9][0-9]*$ ]] || refuse "--seconds $seconds"
((${#targets[@]})) || targets=("${ALL[@]}")

cmake --preset fuzz --log-level=WARNING >/dev/null
cmake --build --preset fuzz --parallel "$(nproc)" --target "${targets[@]/%/_fuzzer}"

export UBSAN_OPTIONS=print_stacktrace=1
# Recording a long stack for every allocation would take most of the time.
export ASAN_OPTIONS=malloc_context_size=5
for target in "${targets[@]}"; do
  fuzzer=$PWD/build/fuzz/bin/${target}_fuzzer
  work=$PWD/build/fuzz/runs/$target
  mkdir -p "$work/corpus"
  (cd "$work" && "$fuzzer" --prepare)
  echo "Fuzzing $target for $seconds s; the log is $work/log"
  # With this many features, the entropic schedule's bookkeeping would take most of the time too.
  if ! "$fuzzer" -max_total_time="$seconds" -timeout=120 -max_len=10000 -dict="$work/dictionary" \
    -entropic=0 -artifact_prefix="$work/" "$work/corpus" "$work/seeds" \
    2>"$work/log"; then
    grep -v '^#[0-9]' "$work/log" | tail -n 100 >&2
    exit 1
  fi
  grep -P '^#\d+\s+DONE' "$work/log"
done
