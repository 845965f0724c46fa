"""Which share of each global batch this process reads: its rank among the data-parallel ones."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from prepkit.errors import InputError

RankAndSize = tuple[int, int]  # a rank, and how many there are

_SPECIAL_STEPS = 0xFFFFFFF0  # and above: the batch script, and the shell that salloc starts
_BARE_SHELL = re.compile(rb"([^\0]*/|-)?(ba|z|da|k|c|tc|fi)?sh\0(--[a-z]+\0|-[a-bd-z]+\0)*")
# Where the tasks of a step meet to train one model.
_RENDEZVOUS_VARIABLES = ("MASTER_ADDR", "JAX_COORDINATOR_ADDRESS", "HOROVOD_SIZE")
_DATA_DIMENSIONS = ("dp_replicate", "dp_shard", "dp")


def _is_started_by_hand() -> bool:
    """Return whether this process was typed into a task's shell, as after `srun -n4 --pty bash`.

    Only the first task's shell gets commands there, so the process has no peers.
    """
    try:
        task = Path(f"/proc/{os.environ['SLURM_TASK_PID']}/cmdline").read_bytes()
    except (KeyError, OSError):
        return False
    return bool(_BARE_SHELL.fullmatch(task))


def _trains_with_other_tasks() -> bool:
    """Return whether a step's tasks train one model. In a sweep, each needs all of the rows."""
    jax = sys.modules.get("jax.distributed")
    is_jax_joined = jax is not None and hasattr(jax, "is_initialized") and jax.is_initialized()
    return is_jax_joined or any(name in os.environ for name in _RENDEZVOUS_VARIABLES)


def _rank_in_step() -> RankAndSize:
    env = os.environ
    # A batch script sees SLURM_NTASKS too, but is one process until it calls srun.
    is_batch_script = "SLURM_JOB_ID" in env and "SLURM_STEP_ID" not in env
    is_special = not 0 <= int(env.get("SLURM_STEP_ID", 0)) < _SPECIAL_STEPS
    if "SLURM_PROCID" not in env or is_batch_script or is_special or not _trains_with_other_tasks():
        return 0, 1
    rank = int(env["SLURM_PROCID"])
    if rank == 0 and "SLURM_PTY_PORT" in env and _is_started_by_hand():
        return 0, 1
    return rank, int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS") or 1)


def _rank_in_megatron() -> RankAndSize | None:
    state = sys.modules.get("megatron.core.parallel_state")
    if state and state.model_parallel_is_initialized():
        return state.get_data_parallel_rank(), state.get_data_parallel_world_size()
    return None


def _rank_in_mesh(mesh: Any, dimensions: list[str]) -> RankAndSize:
    rank = 0
    size = 1
    for name in dimensions:
        rank = rank * mesh[name].size() + mesh.get_local_rank(name)
        size *= mesh[name].size()
    return rank, size


def _rank_in_accelerate() -> RankAndSize | None:
    module = sys.modules.get("accelerate.state")
    if module is None:
        return None
    mesh = module.AcceleratorState._shared_state.get("device_mesh")
    if not mesh:
        return None
    # Under DeepSpeed's sequence parallelism, each rank brings a batch and shares it out itself.
    names = [name for name in mesh.mesh_dim_names if name in (*_DATA_DIMENSIONS, "sp")]
    return _rank_in_mesh(mesh, names)


def _has_joined() -> bool:
    """Return whether this process has joined a process group of torch.distributed."""
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def detected_rank() -> RankAndSize:
    """Return the rank that the frameworks in this process, or else its launcher, give it."""
    env = os.environ
    if _has_joined():
        distributed = sys.modules["torch.distributed"]
        whole_world = distributed.get_rank(), distributed.get_world_size()
        return _rank_in_megatron() or _rank_in_accelerate() or whole_world
    if "RANK" in env and "WORLD_SIZE" in env:
        return int(env["RANK"]), int(env["WORLD_SIZE"])
    return _rank_in_step()


def _rank_in_group(group: Any) -> RankAndSize:
    if hasattr(group, "mesh_dim_names"):
        if group.ndim <= 1:
            return group.get_local_rank(), group.size()
        dimensions = list(group.mesh_dim_names or ())
        if not dimensions or not set(dimensions) <= set(_DATA_DIMENSIONS):
            raise InputError('group= takes the data-parallel part of a mesh, such as mesh["dp"].')
        return _rank_in_mesh(group, dimensions)
    if not (hasattr(group, "rank") and hasattr(group, "size")):
        raise InputError("group= takes the data-parallel process group that this rank is in.")
    return group.rank(), group.size()


def resolve_rank(rank: int | None, world_size: int | None, group: Any = None) -> RankAndSize:
    """Return the rank and the world size, as given or as detected."""
    if group is not None:
        if rank is not None or world_size is not None:
            raise InputError("Give group, or rank and world_size, and not both.")
        return _rank_in_group(group)
    if rank is None and world_size is None:
        rank, world_size = detected_rank()
    if rank is None and world_size == 1:
        rank = 0
    if rank is None or world_size is None:
        raise InputError("Give both rank and world_size, or neither.")
    if not 0 <= rank < world_size:
        raise InputError(f"rank must be from 0 to below world_size {world_size}, not {rank}.")
    return rank, world_size


def require_same_rank(earlier: RankAndSize) -> None:
    """Refuse a loader that was made before its process joined the others, with another rank."""
    if not _has_joined():
        return
    now = detected_rank()
    if now != earlier:
        raise InputError(
            f"This loader was made as rank {earlier[0]} of {earlier[1]}, and its process is now "
            f"data-parallel rank {now[0]} of {now[1]}. Make it after the process groups, or give "
            "it group=, or rank and world_size."
        )
