"""prepkit inspect --step: a training run's loader, made again from its state or its settings."""

from pathlib import Path
from typing import Any

from prepkit.errors import InputError
from prepkit.loading.batches import loader
from prepkit.loading.model_types import NO_MODEL
from prepkit.loading.opening import load
from prepkit.loading.origins import RecordOrigin
from prepkit.store.commit import read_json
from prepkit.store.manifest import NOISY_LAYOUTS
from prepkit.training import load_mix

# The arguments of `loader` that a state records.
_LOADER_SETTINGS = (
    "global_batch_size",
    "shuffle",
    "seed",
    "shuffle_block",
    "drop_last",
    "group_by_length",
)


def _read_state(path: Path) -> dict[str, Any]:
    state = read_json(path, dict[str, Any])
    if state is None:
        raise InputError(
            f"{path} does not hold a JSON object. Write it with json.dump(batches.state_dict())."
        )
    return state


def _load_arguments(state: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that `load` had, from the state of a loader of one dataset."""
    content = state.get("read", {}).get("sources", {}).get("", {}).get("content")
    if not content:
        return {}
    arguments = content["options"] | {"version": content["version"]}
    if arguments.pop("layout") not in NOISY_LAYOUTS:
        del arguments["mask_rate"]
    return dict(arguments)


def records_of_step(
    targets: list[Path],
    step: int,
    *,
    split: str,
    state_file: Path | None,
    batch_size: int | None,
    seed: int | None,
    row_shape: dict[str, Any],
    job_options: dict[str, Any],
) -> list[RecordOrigin]:
    """Return where each record of a training step came from.

    Args:
        targets: One output or job file.
        row_shape: The `seq_len` and `pack` for an output, each of which may be None.
        job_options: The `model` and `save_dir` for a job file.
    """
    has_state_alone = state_file and not batch_size and seed is None
    has_settings_alone = batch_size and not state_file
    if len(targets) > 1 or not (has_state_alone or has_settings_alone):
        raise InputError(
            "--step takes one output or job file, and either --state or --batch-size and --seed."
        )
    (target,) = targets
    state = _read_state(state_file) if state_file else {}
    row_shape = {name: value for name, value in row_shape.items() if value is not None}
    if not target.is_file():
        arguments = _load_arguments(state) | row_shape
        rows = load(target, split, numpy=True, model_type=NO_MODEL, **arguments)
    elif row_shape:
        raise InputError(
            "A job file's [mix] table says how it is loaded. Leave --seq-len and --pack out."
        )
    else:
        rows = load_mix(target, split=split, numpy=True, model_type=NO_MODEL, **job_options)
    settings: dict[str, Any] = {"global_batch_size": batch_size, "seed": seed or 0}
    settings |= {name: state[name] for name in _LOADER_SETTINGS if name in state}
    batches = loader(rows, rank=0, world_size=1, **settings)
    if state:
        batches.load_state_dict(state)
    return batches.origins(step)
