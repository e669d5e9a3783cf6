#!/usr/bin/env bash
# Makes build/trainers an environment with torchtitan, Megatron-LM and the project's PyTorch, and
# build/paddleformers one with PaddleFormers and the project's Paddle.
set -euo pipefail
cd "$(dirname "$0")/../.."

readonly MEGATRON=0.21.0

tests/support/python_env.sh trainers tests/trainers/requirements.txt python
tests/support/python_env.sh paddleformers tests/trainers/paddleformers_requirements.txt python

# Megatron's wheels are for Python 3.12, and Debian 12 has 3.11. Their one compiled module
# indexes data sets, which no check does.
packages=$(echo build/trainers/lib/python3*/site-packages)
[[ -d $packages/megatron_core-$MEGATRON.dist-info ]] ||
  build/trainers/bin/python -m pip install --quiet --no-cache-dir --no-deps --upgrade \
    --target "$packages" --python-version 3.12 --ignore-requires-python \
    --only-binary :all: --platform "manylinux_2_28_$(uname -m)" "megatron-core==$MEGATRON"
