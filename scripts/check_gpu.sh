#!/usr/bin/env bash
# On a machine with an NVIDIA GPU: tests the executors and the models there, then races them against PyTorch.
# All data and weights are generated.
#
#   scripts/check_gpu.sh          installs with uv
#   scripts/check_gpu.sh WHEELS   needs no network and no uv, but a python3 with JAX and PyTorch; see gpu_wheels.py
#
# The checks end within CHECK_SECONDS. CHECK_PLATFORM=cpu rehearses them without a GPU.
set -euo pipefail
wheels=${1:+$(realpath "$1")} platform=${CHECK_PLATFORM:-gpu} limit=${CHECK_SECONDS:-570}
cd "$(dirname "$0")/.."

if [ -n "$wheels" ]; then
    site=$(mktemp -d)
    trap 'rm -rf "$site"' EXIT
    python3 -m pip install --quiet --no-index --no-deps --no-compile --no-cache-dir --target "$site" "$wheels"/*.whl
    export PYTHONPATH="$PWD:$site"
    python=python3 peer=(--peer-python "${CHECK_PEER_PYTHON:-python3}")
else
    uv sync --extra cuda --extra pretrained
    python=.venv/bin/python peer=() SECONDS=0
fi
count=$($python -c "import jax; print(len(jax.devices('$platform')))")
export XLA_PYTHON_CLIENT_PREALLOCATE=false

results=() status=0
check() {
    local name=$1 outcome=passed left=$((limit - SECONDS))
    shift
    if [ $left -le 0 ]; then outcome="NOT RUN, for lack of time"; else
        timeout --signal KILL $left "$@" || outcome=$([ $SECONDS -ge "$limit" ] && echo "OUT OF TIME" || echo FAILED)
    fi
    [ "$outcome" = passed ] || status=1
    results+=("$name: $outcome, at $SECONDS s")
}

tests=(tests/simulate/test_on_the_accelerator.py tests/simulate/test_lanes.py tests/methods/test_diloco.py)
tests+=(tests/models/test_language.py tests/models/test_attention.py tests/models/test_fused_attention.py)
[ "$count" -lt 4 ] || tests+=(tests/simulate/test_sharding.py)
# Compiling takes most of their time, so they run side by side. Bit-exact resume needs deterministic kernels.
# Executors agree to five digits only if their training steps do not round to TF32.
check tests env JAX_DEFAULT_MATMUL_PRECISION=highest XLA_FLAGS="${XLA_FLAGS:-} --xla_gpu_deterministic_ops=true" \
    $python -m pytest --quiet -n "$(($(nproc) < 12 ? $(nproc) : 12))" -m "" "${tests[@]}" \
    -k "${CHECK_TESTS:-not test_lanes or agree or resumes or mixed}"
for work in transformer smollm2 vit; do
    check $work $python scripts/benchmarks/language.py --gpu --repeats 1 --works $work "${peer[@]}"
done
for race in ${CHECK_RACES:-gpu_mlp gpu_lenet}; do
    check "$race" $python scripts/benchmarks/peers.py --repeats 1 --races "$race" "${peer[@]}"
done
printf '%s\n' "${results[@]}"
exit $status
