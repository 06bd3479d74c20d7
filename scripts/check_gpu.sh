#!/usr/bin/env bash
# On a machine with an NVIDIA GPU: runs the tests there, then times each block width, the serial executor and PyTorch.
set -euo pipefail
cd "$(dirname "$0")/.."
uv sync --extra cuda --extra tfds
uv run --no-sync python -c 'import jax; print(jax.devices("gpu"))'
# Bit-exact resume needs deterministic kernels.
XLA_FLAGS=--xla_gpu_deterministic_ops=true uv run --no-sync pytest
uv run --no-sync python scripts/benchmarks/peers.py --races gpu_mlp gpu_lenet gpu_resnet
