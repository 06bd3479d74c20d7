#!/usr/bin/env bash
# Trains one run on all the GPUs of a SLURM job. Its arguments are those of `fedjax-ssp train`:
#
#     sbatch --nodes 2 --gpus-per-node 8 --time 4:00:00 scripts/train.sbatch config.toml --out runs/first
#
# Two minutes before the time limit, SLURM sends SIGTERM and the run saves a checkpoint. Submit the same command again
# to continue. A pre-empted job is queued again by itself.
#SBATCH --job-name fedjax-ssp
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
#SBATCH --signal TERM@120
#SBATCH --requeue
#SBATCH --open-mode append
set -euo pipefail

# Without --out, a job that is queued again would start a new run.
if [[ ! " $* " =~ \ --out[\ =] ]]; then
    echo "error: --out: name a folder that all the hosts share" >&2
    exit 2
fi
# A host that has saved must not end the others.
srun --kill-on-bad-exit=0 fedjax-ssp train "$@"
