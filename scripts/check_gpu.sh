#!/usr/bin/env bash
# On a machine with an NVIDIA GPU: tests the executors there, then times several block widths against PyTorch.
# The data and weights of the races are generated, and only packages are downloaded.
set -euo pipefail
cd "$(dirname "$0")/.."
uv sync --extra cuda --extra pretrained
uv run --no-sync python -c 'import jax; print(jax.devices("gpu"))'
# Bit-exact resume needs deterministic kernels.
XLA_FLAGS="${XLA_FLAGS:-} --xla_gpu_deterministic_ops=true" uv run --no-sync pytest -m slow tests/simulate/test_lanes.py \
    -k "agree or resumes or mixed"
uv run --no-sync python scripts/benchmarks/peers.py --repeats 1 --races gpu_mlp gpu_lenet gpu_resnet18 gpu_minilm
