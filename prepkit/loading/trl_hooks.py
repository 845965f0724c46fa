"""Changes to TRL's trainers, so that they take prepared ids and name their data in checkpoints.

Only SFTTrainer can be told not to prepare a dataset again. For the others that takes TRL's private
names, whose every use is here.
"""

import copy
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from prepkit.errors import InputError
from prepkit.loading.dataset import SplitDataset
from prepkit.loading.mixture import Mixture
from prepkit.loading.provenance import write_provenance
from prepkit.store.network import make_folder

log = logging.getLogger("prepkit")


class _PreparedPreferencesMixin:
    """Makes DPOTrainer or KTOTrainer use the ids that its rows have, and not tokenize them."""

    def _prepare_dataset(self: Any, dataset: Any, tokenizer: Any, args: Any, name: str) -> Any:
        if "prompt_ids" not in dataset.column_names:  # one that is given to evaluate()
            return super()._prepare_dataset(dataset, tokenizer, args, name)  # type: ignore[misc]
        if "completion_ids" not in dataset.column_names:  # DPO's
            return dataset
        # KTO takes its rows in order, and sets each prompt against its neighbour's completion.
        if name == "train":
            dataset = dataset.shuffle(seed=args.seed)
        if not self.calculate_KL:
            return dataset
        batch_size = args.per_device_train_batch_size
        return dataset.map(_neighbours_completions, batched=True, batch_size=batch_size)

    def _precompute_ref_logps(self: Any, dataset: Any, name: str, batch_size: int) -> Any:
        if "completion_ids" not in dataset.column_names:
            needed = ["ref_chosen_logps", "ref_rejected_logps"]
        else:
            needed = ["ref_logps", "ref_KL_logps"] if self.calculate_KL else ["ref_logps"]
        present = [column for column in needed if column in dataset.column_names]
        if present == needed and not any(dataset.data[column].null_count for column in present):
            log.info("The %s rows bring their reference log-probabilities.", name)
            return dataset
        dataset = dataset.remove_columns(present) if present else copy.copy(dataset)
        # TRL's cache file lies beside the dataset's own. These rows have none, so each rank would
        # look in a temporary folder of its own for what the first has written.
        folder = Path(self.args.output_dir)
        make_folder(folder)
        dataset._get_cache_file_path = lambda key: str(folder / f"reference-logps-{key}.arrow")
        return super()._precompute_ref_logps(dataset, name, batch_size)  # type: ignore[misc]


def _neighbours_completions(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    *others, last = batch["completion_ids"]
    return {"KL_completion_ids": [last, *others]}


class _PreparedPromptsMixin:
    """Makes GRPOTrainer generate from the ids that its rows have, and not tokenize the prompts."""

    def _generate_and_score_completions(self: Any, inputs: list[dict[str, Any]]) -> Any:
        self._prepared_ids = [row.get("input_ids") for row in inputs]
        return super()._generate_and_score_completions(inputs)  # type: ignore[misc]

    def _tokenize_prompts(self: Any, prompts: list[Any]) -> Any:
        ids = self._prepared_ids
        self._prepared_ids = [None]  # they are for this call alone
        # Tools and environments that are given to the trainer add to the prompt.
        if None in ids or self.tools or self.environment_factories:
            return super()._tokenize_prompts(prompts)  # type: ignore[misc]
        return ids, None, {}


class _PrepkitDataMixin:
    """Makes a trainer name its data in each checkpoint, and give a loss for a whole mixture."""

    prepkit_data: tuple[SplitDataset | Mixture, SplitDataset | Mixture | None]

    def save_model(self: Any, output_dir: str | None = None, *args: Any, **options: Any) -> None:
        """Save the model, with prepkit.json beside it. Checkpoints are saved through this too."""
        super().save_model(output_dir, *args, **options)  # type: ignore[misc]
        if self.args.should_save:
            trained, evaluated = self.prepkit_data
            folder = Path(output_dir or self.args.output_dir)
            write_provenance(
                folder, trained.sampler, None if evaluated is None else evaluated.sampler
            )

    def evaluate(self: Any, eval_dataset: Any = None, *args: Any, **options: Any) -> Any:
        """Evaluate, and add to each source's loss that of all, which early stopping goes by."""
        metrics = super().evaluate(eval_dataset, *args, **options)  # type: ignore[misc]
        _, evaluated = self.prepkit_data
        if eval_dataset is None and isinstance(evaluated, Mixture):
            prefix = options.get("metric_key_prefix", "eval")
            sizes = {name: len(rows) for name, rows in self.eval_dataset.items()}
            total = sum(metrics[f"{prefix}_{name}_loss"] * size for name, size in sizes.items())
            metrics[f"{prefix}_loss"] = total / sum(sizes.values())
            self.log({f"{prefix}_loss": metrics[f"{prefix}_loss"]})
        return metrics


_MIXINS = {
    "DPO": _PreparedPreferencesMixin,
    "KTO": _PreparedPreferencesMixin,
    "GRPO": _PreparedPromptsMixin,
}


def subclass_for(
    trainer_class: Any,
    family: str,
    trained: SplitDataset | Mixture,
    evaluated: SplitDataset | Mixture | None,
) -> Any:
    """Return a subclass of a trainer for these rows. `family` is its TRL base, such as "DPO"."""
    class_name = trainer_class.__name__
    if mixin := _MIXINS.get(family):
        for name, value in vars(mixin).items():
            if inspect.isfunction(value) and not hasattr(trainer_class, name):
                raise InputError(
                    f"This TRL's {family}Trainer has no {name}. prepkit needs TRL 1.20."
                )
        trainer_class = type(class_name, (mixin, trainer_class), {})
    attributes = {"prepkit_data": (trained, evaluated)}
    return type(class_name, (_PrepkitDataMixin, trainer_class), attributes)


@contextmanager
def on_model_loaded(family: str, adapt: Callable[[Any], None]) -> Iterator[None]:
    """Within this block, call `adapt` on every model that a trainer loads by its name."""
    module: Any = import_module(f"trl.trainer.{family.lower()}_trainer")
    create_model = module.create_model_from_path

    def create_and_adapt(*args: Any, **options: Any) -> Any:
        model = create_model(*args, **options)
        adapt(model)
        return model

    module.create_model_from_path = create_and_adapt
    try:
        yield
    finally:
        module.create_model_from_path = create_model
