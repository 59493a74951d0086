#!/bin/bash
# This script runs a clickmill command on GPU nodes. Submit it with:
#   sbatch slurm/gpu.sbatch run --base-dir DIR
# On several nodes, `train` also needs --trusted-network INTERFACE: see docs/slurm.md.
#SBATCH --job-name=clickmill
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=1:00:00
#SBATCH --signal=USR1@30

CLICKMILL_SLURM=True CLICKMILL_BACKEND=gpu exec srun --export=ALL clickmill "$@"
