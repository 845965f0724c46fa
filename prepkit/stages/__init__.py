"""The stages of a run, in their order. A new one is a module here and a line in this list."""

from pathlib import Path
from pkgutil import resolve_name

from prepkit.errors import InputError
from prepkit.plan.plan import Plan
from prepkit.stages.base import Stage
from prepkit.store import older

_STAGE_CLASSES = (  # each as MODULE:CLASS
    "cut:Cut",
    "curate:Curate",
    "tokenize:Tokenize",
    "seal:Seal",
    "verify:Verify",
    "check:Check",
)
_KINDS: list[type[Stage]] = [resolve_name(f"{__name__}.{entry}") for entry in _STAGE_CLASSES]
STAGES = {kind.name: kind for kind in _KINDS}


def stages_of(plan: Plan, folder: Path, no_gpu: str | None = None) -> list[Stage]:
    """Return the stages of the run in `folder`. `no_gpu` says why Slurm gave it no GPU, if so."""
    names = [name for name in plan.stages if name not in older.RETIRED_STAGES]
    if unknown := set(names) - STAGES.keys():
        raise InputError(
            f"{folder} has a stage, {min(unknown)}, that this prepkit lacks. Upgrade prepkit."
        )
    return [stage for name in names for stage in STAGES[name].stages(plan, folder, no_gpu)]
