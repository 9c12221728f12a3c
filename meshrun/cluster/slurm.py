"""Reads this task's place in a Slurm job from the environment."""

import re
from collections.abc import Mapping

from meshrun.errors import UsageError

# The first is what the step itself was given. sbatch sets the others for a whole job.
_BINDINGS = ("SLURMD_TRES_BIND", "SLURM_GPU_BIND", "SLURM_TRES_BIND")
_FIX = "Start one task on each node, such as with --ntasks-per-node=1 --gpus-per-node=N."


def is_job(environment: Mapping[str, str]) -> bool:
    return "SLURM_JOB_ID" in environment


def has_several_tasks(environment: Mapping[str, str]) -> bool:
    """Whether `srun` started several tasks. A batch script has their count, but runs alone."""
    return int(environment.get("SLURM_NTASKS", 1)) > 1 and "SLURM_STEP_NODELIST" in environment


def gpus_of_task(environment: Mapping[str, str], gpus_on_node: int) -> list[int]:
    """Returns this task's GPUs, numbered as CUDA does: from 0, among those that it can see.

    jax would take the one with the task's own number, which a task with bound GPUs does not have.
    """
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    visible = gpus_on_node if listed is None else len(listed.split(","))
    tasks = _tasks_on_node(environment)
    if visible == 1 or _has_own_gpus(environment, visible):
        return list(range(visible))
    if visible % tasks:
        raise UsageError(
            f"{tasks} Slurm tasks cannot share this node's {visible} GPUs evenly. {_FIX}"
        )
    each = visible // tasks
    first = int(environment.get("SLURM_LOCALID", 0)) * each
    return list(range(first, first + each))


def _has_own_gpus(environment: Mapping[str, str], visible: int) -> bool:
    """Whether the visible GPUs are bound to this task, by --gpus-per-task or --gpu-bind."""
    binding = next(filter(None, map(environment.get, _BINDINGS)), "")
    if "none" in binding:
        return False
    per_task = environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    return per_task == str(visible) or bool(re.search("per_task|mask_gpu", binding))


def _tasks_on_node(environment: Mapping[str, str]) -> int:
    """Returns the number of tasks on this node. Slurm writes 2, 2, 2 and 1 as "2(x3),1"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    node = int(environment.get("SLURM_NODEID", 0))
    if node < len(counts):
        return counts[node]
    return -(-int(environment["SLURM_NTASKS"]) // int(environment.get("SLURM_STEP_NUM_NODES", 1)))
