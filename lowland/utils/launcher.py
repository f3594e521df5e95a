"""This process's place in a job that torchrun, a cluster's operator, `srun` or `mpirun` has started."""

import os
from typing import NamedTuple

from lowland.utils.messages import InputError

VARIABLES = [
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # A batch script has SLURM_NTASKS too, but is one process. Only srun's tasks have a step.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
]
"""For each launcher, those that hold the fields of `Ranks`. An inner launcher comes before one that may start it."""


class Ranks(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int


def launched_ranks() -> Ranks | None:
    """Returns None for a process that is on its own."""
    if not (names := next((each for each in VARIABLES if each[1] in os.environ), None)):
        return None
    texts = [os.environ.get(name, "") for name in names]
    can_meet = "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ
    if texts[1] == "1" and not (can_meet and texts[0] == "0" and names == VARIABLES[0]):
        return None
    if not (can_meet and texts[0].isdecimal() and texts[1].isdecimal() and int(texts[0]) < int(texts[1])):
        raise InputError(
            f"{names[1]}={texts[1]} says that this is one of several processes. To train one run together, each needs "
            f"its {names[0]}, and the first one's MASTER_ADDR and MASTER_PORT, as torchrun sets them. For a separate "
            "run in each process, set WORLD_SIZE=1."
        )
    local_rank = int(texts[2] if texts[2].isdecimal() else os.environ.get("SLURM_LOCALID", 0))
    return Ranks(int(texts[0]), int(texts[1]), local_rank, int(texts[3]) if texts[3].isdecimal() else local_rank + 1)
