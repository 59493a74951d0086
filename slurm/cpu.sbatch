#!/bin/bash
# This script runs a clickmill command on CPU nodes. Submit it with:
#   sbatch slurm/cpu.sbatch run --base-dir DIR
# On several nodes, `train` also needs --trusted-network INTERFACE: see docs/slurm.md.
#SBATCH --job-name=clickmill
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@30

CLICKMILL_SLURM=True CLICKMILL_BACKEND=cpu exec srun --export=ALL clickmill "$@"
