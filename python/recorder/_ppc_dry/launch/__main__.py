"""Runs the stand-in that the first argument names. bin/ppc-stand-in starts this file."""

import os
import sys

sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))

from _ppc_dry.launch import nvidia_smi, remote, slurm

_PROGRAMS = {
    "in-allocation": slurm.run_in_allocation,
    "mpirun": remote.mpirun,
    "nvidia-smi": nvidia_smi.main,
    "pdsh": remote.pdsh,
    "sbatch": slurm.sbatch,
    "scontrol": slurm.scontrol,
    "srun": slurm.srun,
    "ssh": remote.ssh,
}

sys.exit(_PROGRAMS[sys.argv[1]](sys.argv[2:]))
