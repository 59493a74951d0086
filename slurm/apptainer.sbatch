#!/bin/bash
# This script runs a clickmill command in an Apptainer container on each node. Submit it with:
#   sbatch slurm/apptainer.sbatch IMAGE run --base-dir DIR
# The container can access the folder that you submit from, and the folders in APPTAINER_BIND.
# On several nodes, `train` also needs --trusted-network INTERFACE: see docs/slurm.md.
#SBATCH --job-name=clickmill
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=1:00:00
#SBATCH --signal=USR1@30

image=${1:?Give the image, then the clickmill command.}
CLICKMILL_SLURM=True exec srun --export=ALL apptainer exec --no-privs ${SLURM_JOB_GPUS:+--nv} \
  --bind "$PWD" --pwd "$PWD" "$image" clickmill "${@:2}"
