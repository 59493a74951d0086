#!/bin/bash
# This script runs a clickmill command in a Pyxis container on each node. Submit it with:
#   sbatch slurm/pyxis.sbatch IMAGE run --base-dir DIR
# The container can access the folder that you submit from, so keep the data under it.
# On several nodes, `train` also needs --trusted-network INTERFACE: see docs/slurm.md.
#SBATCH --job-name=clickmill
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=1:00:00
#SBATCH --signal=USR1@30

image=${1:?Give the image, then the clickmill command.}
CLICKMILL_SLURM=True exec srun --export=ALL --container-image="$image" \
  --container-mounts="$PWD:$PWD" --container-workdir="$PWD" clickmill "${@:2}"
