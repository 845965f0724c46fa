"""From a job file to training: `load_mix` and `trainer`."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from prepkit.errors import InputError
from prepkit.job import choices
from prepkit.job.job_file import MixTable, read_job_file, read_toml
from prepkit.loading.dataset import SplitDataset
from prepkit.loading.mixture import Mixture
from prepkit.loading.model_types import NO_MODEL
from prepkit.loading.opening import having_split, load, mix, other_split
from prepkit.store.index import brief_manifest
from prepkit.store.paths import TEXT_FOLDER, OutputDir, SaveDir

PathLike = str | os.PathLike[str]


def model_folders(job_file: PathLike, save_dir: PathLike | None) -> list[Path]:
    """Return the folder in which a job saves each of its models' outputs."""
    job = read_job_file(Path(job_file))[0]
    root = SaveDir.at(Path(save_dir) if save_dir else job.save_dir).root
    return [root / chosen.label for chosen in choices.chosen_models(job)]


def mix_table(job_file: PathLike) -> MixTable:
    """Return a job file's [mix] table. Where it has none, that is an empty one."""
    written = read_toml(Path(job_file), "job file")
    return MixTable.of(written.get("mix", {}), f"{job_file}, [mix]")


def _output_names(job_file: Path) -> tuple[list[str], bool]:
    """Return a job's outputs by name, and whether they are text. Text beside ids is omitted."""
    job = read_job_file(job_file)[0]
    datasets = choices.user_datasets(job, job_file)
    names = [task.output for task in choices.chosen_tasks(job, datasets)]
    names += [choices.output_name(data) for data in datasets if data.recipe != "text"]
    if names:
        return names, False
    return list(map(choices.output_name, datasets)), True


class JobMixture(NamedTuple):
    """A job's outputs for one tokenizer, and how they are mixed."""

    table: MixTable
    outputs: dict[str, Path]

    @classmethod
    def of(
        cls, job_file: PathLike, model: str | None = None, save_dir: PathLike | None = None
    ) -> "JobMixture":
        folders = model_folders(job_file, save_dir)
        table = mix_table(job_file)
        names, is_text = _output_names(Path(job_file))
        if model is None and len(folders) > 1 and not is_text:
            raise InputError(
                f"{job_file} has several models. Give load_mix() model=, or the command --model: "
                f"{', '.join(folder.name for folder in folders)}."
            )
        model_name = model or folders[0].name
        folder = folders[0].parent / (TEXT_FOLDER if is_text else model_name)
        return cls(table, {name: folder / name for name in table.names or names})

    def load(self, split: str, **options: Any) -> Any:
        """Return a split's mixture. One for evaluation has each row once, whatever the weights."""
        manifests = {name: brief_manifest(OutputDir(path)) for name, path in self.outputs.items()}
        splits = [
            manifest.splits[split] for manifest in manifests.values() if split in manifest.splits
        ]
        is_held_out = split != "train" and all(info.is_for_evaluation for info in splits)
        is_weighted = bool(self.table.names) and not is_held_out
        names = list(self.outputs) if is_weighted else having_split(manifests, split)
        options = self.table.load_arguments() | options
        sources = {name: load(self.outputs[name], split, **options) for name in names}
        return mix(sources) if is_held_out else mix(sources, **self.table.arguments())


def load_mix(
    job_file: PathLike,
    model: str | None = None,
    split: str = "train",
    *,
    save_dir: PathLike | None = None,
    **options: Any,
) -> Any:
    """Return the mixture of the outputs that a job has prepared, by its [mix] table if it has one.

    `options` are arguments of `load`, such as `numpy` or `seq_len`. They override the table's.
    """
    return JobMixture.of(job_file, model, save_dir).load(split, **options)


def trainer(
    kind: Any,
    output: PathLike | SplitDataset | Mixture,
    model: Any,
    args: Any = None,
    *,
    split: str = "train",
    eval_split: str | None = None,
    pack: str | None = None,
    **arguments: Any,
) -> Any:
    """Return one of TRL's trainers, ready to train on exactly the ids of an output or a mixture.

    Args:
        kind: SFTTrainer, DPOTrainer, KTOTrainer, RewardTrainer, GRPOTrainer, or a subclass.
        output: An output's folder, a job file, or what `load`, `mix` or `load_mix` returns.
        model: As the trainer takes it.
        args: Its config, such as an SFTConfig. It is copied, and not changed.
        eval_split: The split to evaluate on. A mixture gives a loss for each source too.
        pack: As for `prepkit.load`, with SFTTrainer.
        arguments: The trainer's other arguments, such as reward_funcs or peft_config.
    """
    from prepkit.loading.trainers import make_trainer

    # Packing is checked on the trainer's own model, so the tokenizer's is not asked.
    options: dict[str, Any] = {"numpy": True, "model_type": NO_MODEL}
    if pack:
        options["pack"] = pack
    if isinstance(output, SplitDataset | Mixture):
        if pack or split != "train":
            raise InputError("These rows are loaded already. Give pack and split to load().")
        trained = output
        evaluated = other_split(output, eval_split) if eval_split else None
    elif not isinstance(output, str | os.PathLike):
        raise InputError(
            "trainer() takes an output's folder, a job file, or prepared rows. A mixture of plain "
            "iterables has no ids: prepare each source first."
        )
    elif Path(output).is_file() or Path(output).suffix == ".toml":
        mixture = JobMixture.of(output)
        trained = mixture.load(split, **options)
        evaluated = mixture.load(eval_split, **options) if eval_split else None
    else:
        trained = load(output, split, **options)
        evaluated = load(output, eval_split, **options) if eval_split else None
    return make_trainer(kind, trained, evaluated, model, args, arguments)
