"""prepkit inspect --step: a training run's loader, made again from its state or its settings."""

from pathlib import Path
from typing import Any

from prepkit.errors import InputError
from prepkit.loading.batches import loader
from prepkit.loading.model_types import NO_MODEL
from prepkit.loading.opening import load
from prepkit.loading.origins import Origin
from prepkit.store.commit import read_json
from prepkit.store.manifest import NOISY_LAYOUTS
from prepkit.training import load_mix

_OF_LOADERS = (
    "global_batch_size",
    "shuffle",
    "seed",
    "shuffle_block",
    "drop_last",
    "group_by_length",
)


def _as_loaded(state: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `load`, for the state of one dataset."""
    content = state.get("read", {}).get("sources", {}).get("", {}).get("content")
    if not content:
        return {}
    options = content["options"] | {"version": content["version"]}
    if options.pop("layout") not in NOISY_LAYOUTS:
        del options["mask_rate"]
    return dict(options)


def records_of_step(
    targets: list[Path],
    step: int,
    split: str,
    state_file: Path | None,
    batch_size: int | None,
    seed: int | None,
    shape: dict[str, Any],
    of_job: dict[str, Any],
) -> list[Origin]:
    shape = {name: value for name, value in shape.items() if value is not None}
    if (
        len(targets) > 1
        or bool(state_file) == bool(batch_size)
        or (state_file and seed is not None)
    ):
        raise InputError(
            "--step takes one output or job file, and either --state or --batch-size and --seed."
        )
    state = read_json(state_file, dict[str, Any]) if state_file else {}
    if state is None:
        raise InputError(
            f"{state_file} is no JSON object. Write it with json.dump(batches.state_dict())."
        )
    if targets[0].is_file() and shape:
        raise InputError(
            "A job file's [mix] table says how it is loaded. Leave --seq-len and --pack out."
        )
    if targets[0].is_file():
        rows = load_mix(targets[0], split=split, numpy=True, model_type=NO_MODEL, **of_job)
    else:
        rows = load(targets[0], split, numpy=True, model_type=NO_MODEL, **_as_loaded(state) | shape)
    settings = {"global_batch_size": batch_size, "seed": seed or 0}
    settings |= {name: state[name] for name in _OF_LOADERS if name in state}
    batches = loader(rows, rank=0, world_size=1, **settings)  # type: ignore[arg-type]
    if state:
        batches.load_state_dict(state)
    return batches.origins(step)
