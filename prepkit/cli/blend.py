"""A job's mixture as a blend, which gives another trainer the weights and nothing else."""

from pathlib import Path

from prepkit.cli.terminal import say
from prepkit.errors import InputError
from prepkit.job.job_file import MixTable
from prepkit.store.index import brief_manifest
from prepkit.store.manifest import trained_tokens
from prepkit.store.paths import OutputDir
from prepkit.training import JobMixture

# The settings of [mix] that change what is trained, and what a trainer would do without each.
_WITHOUT_SETTING = {
    "schedule": "use one set of weights throughout",
    "passes": "repeat the sources without end",
    "stop": "repeat the sources without end",
    "rows": "not stop after that many rows",
    "tokens": "not stop after that many tokens",
    "seq_len": "cut rows of its own length",
    "pack": "join and cut the documents in its own way",
    "positions": "not restart the positions at each document",
}
_HELD = ("weights", "by", "interpolation")  # the last only goes with a schedule


def _require_only_weights(job_file: Path, table: MixTable, formats: list[str]) -> None:
    """Refuse the settings that a blend would lose. Name those that only order or lay out rows."""
    consequences = dict(_WITHOUT_SETTING)
    if "olmo" in formats:  # Megatron shuffles documents itself, and nanotron's are shuffled here
        consequences["shuffle_documents"] = "join the documents in their stored order"
    defaults = MixTable()
    changed = [
        name
        for name in table.__struct_fields__
        if name not in _HELD and getattr(table, name) != getattr(defaults, name)
    ]
    if lost := [name for name in changed if name in consequences]:
        names = " and ".join(f"`{name}`" for name in lost)
        effects = ", and ".join(dict.fromkeys(consequences[name] for name in lost))
        raise InputError(
            f"{job_file} sets {names} in [mix], but a blend holds only weights, so the trainer "
            f"would {effects}. Take {names} out of [mix] and use the trainer's own settings, or "
            "train with prepkit.load_mix."
        )
    if changed:
        say(
            "The trainer orders and lays out the rows by its own settings, in the place of "
            f"{', '.join(changed)} in [mix]."
        )


def blend_weights(job_file: Path, mixture: JobMixture, formats: list[str]) -> dict[Path, float]:
    """Return each output's share of the tokens that are trained."""
    table = mixture.table
    _require_only_weights(job_file, table, formats)
    weights: dict[Path, float] = {}
    for name, path in mixture.outputs.items():
        manifest = brief_manifest(OutputDir(path))
        if not table.weights:
            weights[path] = trained_tokens(manifest.splits.values())
        elif table.by == "rows":  # a trainer's rows all have one length, and the sources' may not
            weights[path] = table.weights[name] * manifest.seq_len
        else:
            weights[path] = table.weights[name]
    total = sum(weights.values()) or 1
    return {path: weight / total for path, weight in weights.items()}
