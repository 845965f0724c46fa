"""`prepkit.trainer`: TRL's trainers on exactly the ids of an output or a mixture.

Only SFTTrainer can be told not to prepare a dataset again. For the others that takes TRL's private
names, whose every use is here.
"""

import copy
import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from prepkit.errors import InputError
from prepkit.loading.added_tokens import (
    expose_output_bias,
    grow_embeddings,
    require_trainable,
    train_with_adapters,
)
from prepkit.loading.architecture import miniature
from prepkit.loading.dataset import Rows
from prepkit.loading.leaks import leaks
from prepkit.loading.mixture import Mixture
from prepkit.loading.model_types import NEEDING_FLAT_ROWS
from prepkit.loading.provenance import write_provenance
from prepkit.loading.views import View
from prepkit.loading.views.base import highest_id
from prepkit.store.digest import vocabulary_digest
from prepkit.store.manifest import Manifest
from prepkit.store.network import make_folder
from prepkit.store.paths import OutputDir

log = logging.getLogger("prepkit")

# The recipes whose outputs each takes.
_RECIPES = {
    "SFT": (
        "sft",
        "lm",
        "clm",
        "seq2seq",
        "pretokenized",
        "pretokenized_rows",
        "solution",
        "choice",
    ),
    "DPO": ("dpo",),
    "KTO": ("kto",),
    "Reward": ("reward",),
    "GRPO": ("grpo",),
}


class _AsPrepared:
    def _prepare_dataset(self: Any, dataset: Any, tokenizer: Any, args: Any, name: str) -> Any:
        if "prompt_ids" not in dataset.column_names:  # one that is given to evaluate()
            return super()._prepare_dataset(dataset, tokenizer, args, name)  # type: ignore[misc]
        if "completion_ids" not in dataset.column_names:
            return dataset
        # KTO takes its rows in order, and sets each prompt against its neighbour's completion.
        dataset = dataset.shuffle(seed=args.seed) if name == "train" else dataset
        size = args.per_device_train_batch_size
        return (
            dataset.map(_with_neighbours, batched=True, batch_size=size)
            if self.calculate_KL
            else dataset
        )

    def _precompute_ref_logps(self: Any, dataset: Any, name: str, batch_size: int) -> Any:
        if "completion_ids" not in dataset.column_names:
            needed = ["ref_chosen_logps", "ref_rejected_logps"]
        else:
            needed = ["ref_logps", "ref_KL_logps"] if self.calculate_KL else ["ref_logps"]
        kept = [column for column in needed if column in dataset.column_names]
        if kept == needed and not any(dataset.data[column].null_count for column in kept):
            log.info("The %s rows bring their reference log-probabilities.", name)
            return dataset
        dataset = dataset.remove_columns(kept) if kept else copy.copy(dataset)
        # TRL's cache file lies beside the dataset's own. These rows have none, so each rank would
        # look in a temporary folder of its own for what the first has written.
        folder = Path(self.args.output_dir)
        make_folder(folder)
        dataset._get_cache_file_path = lambda key: str(folder / f"reference-logps-{key}.arrow")
        return super()._precompute_ref_logps(dataset, name, batch_size)  # type: ignore[misc]


def _with_neighbours(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    *others, last = batch["completion_ids"]
    return {"KL_completion_ids": [last, *others]}


class _AsPrompted:
    def _generate_and_score_completions(self: Any, inputs: list[dict[str, Any]]) -> Any:
        self._prepared_ids = [row.get("input_ids") for row in inputs]
        return super()._generate_and_score_completions(inputs)  # type: ignore[misc]

    def _tokenize_prompts(self: Any, prompts: list[Any]) -> Any:
        ids, self._prepared_ids = self._prepared_ids, [None]
        # Tools and environments that are given to the trainer add to the prompt.
        if None in ids or self.tools or self.environment_factories:
            return super()._tokenize_prompts(prompts)  # type: ignore[misc]
        return ids, None, {}


class _NamingItsData:
    prepkit_data: tuple[Rows | Mixture, Rows | Mixture | None]

    def save_model(self: Any, output_dir: str | None = None, *given: Any, **options: Any) -> None:
        """Each checkpoint is saved through this too."""
        super().save_model(output_dir, *given, **options)  # type: ignore[misc]
        if self.args.should_save:
            trained, evaluated = self.prepkit_data
            folder = Path(output_dir or self.args.output_dir)
            write_provenance(folder, trained.feed, None if evaluated is None else evaluated.feed)

    def evaluate(self: Any, eval_dataset: Any = None, *given: Any, **options: Any) -> Any:
        """Beside each source's loss, give that of all, which early stopping goes by."""
        metrics = super().evaluate(eval_dataset, *given, **options)  # type: ignore[misc]
        if eval_dataset is None and isinstance(self.prepkit_data[1], Mixture):
            prefix = options.get("metric_key_prefix", "eval")
            sizes = {name: len(rows) for name, rows in self.eval_dataset.items()}
            total = sum(metrics[f"{prefix}_{name}_loss"] * size for name, size in sizes.items())
            metrics[f"{prefix}_loss"] = total / sum(sizes.values())
            self.log({f"{prefix}_loss": metrics[f"{prefix}_loss"]})
        return metrics


def _require_one_format(views: list[View]) -> None:
    """Refuse sources that a trainer, and the model that it saves, could not treat alike."""
    recipes = {view.manifest.recipe["name"]: view.manifest.task for view in views}
    if len(recipes) > 1:
        made = " and ".join(f"{task} by {recipe}" for recipe, task in recipes.items())
        raise InputError(
            f"A trainer takes the rows of one recipe, and this mixture has several: {made}. "
            "Prepare them with one, or train on it with prepkit.loader."
        )
    templates = {
        view.manifest.recipe["template"].get("source"): view.manifest.task
        for view in views
        if view.manifest.recipe.get("form") == "chat"
    }
    if len(templates) > 1:
        raise InputError(
            f"{' and '.join(templates.values())} were written with different chat templates, and "
            "a model has one. Give the whole job the same --chat-template."
        )
    if any(view.options.shift for view in views):
        raise InputError("A trainer's model shifts the labels itself. Leave shift out.")


def _training_table(rows: Rows | Mixture, family: str, args: Any) -> Any:
    if isinstance(rows, Rows):
        return rows.to_hf()
    batch_size = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    if len(rows.feed.blend.schedule.steps) > 1:
        if family in ("KTO", "GRPO"):
            raise InputError(
                f"{family}Trainer orders the rows itself, so it cannot follow a schedule. Give "
                "the mixture weights."
            )
        args.train_sampling_strategy = "sequential"
    feed = rows.feed.for_steps_of(batch_size)
    if feed.size is None and args.max_steps <= 0:
        raise InputError(
            "This mixture has no end, so a trainer would not know its epoch. Give the trainer "
            "max_steps, or give the mixture rows, tokens, passes or another stop."
        )
    return rows.to_hf(args.max_steps * batch_size if feed.size is None else None, batch_size)


def _family(kind: Any, folder: OutputDir, manifest: Manifest) -> str:
    names: list[str] = [
        base.__name__.removesuffix("Trainer") for base in getattr(kind, "__mro__", ())
    ]
    if (family := next((name for name in names if name in _RECIPES), None)) is None:
        choices = ", ".join(f"{name}Trainer" for name in _RECIPES)
        raise InputError(f"trainer() takes one of TRL's {choices}, or a subclass; not {kind!r}.")
    recipe, is_seq2seq = manifest.recipe["name"], manifest.tokenizer.family == "seq2seq"
    if recipe not in _RECIPES[family] or is_seq2seq:
        model_kind = ", for a causal model" if is_seq2seq else ""
        raise InputError(
            f"{family}Trainer would misread {folder.root}, which the recipe {recipe} made with "
            f"{manifest.tokenizer.name}. Prepare it with --recipe {_RECIPES[family][0]}"
            f"{model_kind}."
        )
    return family


def _configured(family: str, args: Any, seq_len: int) -> Any:
    import trl

    kind = getattr(trl, f"{family}Config")
    args = kind() if args is None else copy.copy(args)
    if not isinstance(args, kind):
        raise InputError(f"args must be a {kind.__name__}, not a {type(args).__name__}.")
    if getattr(args, "packing", False):
        raise InputError("TRL's packing would prepare the rows again. Give trainer() pack=.")
    if hasattr(args, "max_length"):  # by default, TRL cuts or drops whatever is over 1,024 tokens
        if args.max_length not in (None, kind.max_length) and args.max_length < seq_len:
            raise InputError(
                f"max_length={args.max_length} would cut rows of up to {seq_len} tokens. "
                "Leave it out, and prepare them with that --seq-len."
            )
        args.max_length = None
    if family == "SFT":
        args.dataset_kwargs = {**(args.dataset_kwargs or {}), "skip_prepare_dataset": True}
    if family == "GRPO":
        args.remove_unused_columns = False
    return args


def _require_vocabulary(tokenizer: Any, manifest: Manifest) -> None:
    prepared = manifest.tokenizer
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    if not prepared.vocabulary:
        return
    if vocabulary_digest(tokenizer.get_vocab(), prepared.vocab_size) != prepared.vocabulary:
        raise InputError(
            f"The output was prepared with {prepared.name}, and the trainer's tokenizer "
            f"({tokenizer.name_or_path}) has other ids. Prepare it with that --tokenizer."
        )


def _tokens_to_learn(manifest: Manifest, tokenizer: Any) -> set[int]:
    """Return the tokens that flags added, and those of a chat template that a flag gave."""
    ids = set(manifest.tokenizer.added_ids)
    if "chat_template.jinja" in manifest.tokenizer_files:
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        template = str(tokenizer.chat_template)
        ids |= {index for token, index in tokenizer.get_added_vocab().items() if token in template}
    return ids


class _Fitter:
    """Makes each model ready for an output's tokens, before a trainer wraps or runs it."""

    def __init__(self, views: list[View], arguments: dict[str, Any]) -> None:
        self._views = views
        self._manifest = views[0].manifest
        self._tokenizer = arguments.get("processing_class")
        self._peft_config = arguments.get("peft_config")
        self._is_first = True  # the one that is trained; a reference model follows it

    def grow(self, model: Any) -> set[int]:
        """Give a model the embeddings that it lacks, and return the tokens that it has to learn."""
        info = self._manifest.tokenizer
        ids = _tokens_to_learn(self._manifest, self._tokenizer)
        size = model.config.get_text_config().vocab_size
        # Some tokenizers have more ids than their own model, which text never gives.
        if size < info.vocab_size and max([*ids, *map(highest_id, self._views)]) >= size:
            ids |= set(range(size, info.vocab_size))
            grow_embeddings(model, info.vocab_size)
        return ids

    def fit(self, model: Any) -> Any:
        ids = self.grow(model)
        if self._is_first and ids and self._peft_config is not None:
            train_with_adapters(self._peft_config, model, ids)
        elif (
            self._is_first and self._manifest.tokenizer.added_ids and hasattr(model, "peft_config")
        ):
            require_trainable(model)
        self._is_first = False
        return model

    @contextmanager
    def on_loading(self, family: str) -> Iterator[None]:
        """Meanwhile, fit every model that the trainer loads by its name, with its own options."""
        module: Any = import_module(f"trl.trainer.{family.lower()}_trainer")
        create = module.create_model_from_path
        module.create_model_from_path = lambda *given, **options: self.fit(
            create(*given, **options)
        )
        try:
            yield
        finally:
            module.create_model_from_path = create


def _require_no_leak(made: Any, manifest: Manifest) -> None:
    """Prove packing on the trainer's own model and collator. One flat row is used if need be."""
    from transformers import AutoModelForCausalLM

    model, collator = made.model, made.data_collator
    config = model.config.get_text_config()
    is_sharded = made.is_fsdp_enabled or made.is_deepspeed_enabled
    needs_autocast = "flash" in str(config._attn_implementation) and model.dtype.itemsize > 2
    if is_sharded or needs_autocast:  # so it cannot run outside a training step
        model = miniature(AutoModelForCausalLM, model.config, _attn_implementation=None)
    if config.model_type in NEEDING_FLAT_ROWS and hasattr(collator, "padding_free"):
        collator.padding_free = True
        made.padding_free = True
    try:
        has_leak = leaks(model, collator, min(manifest.tokenizer.vocab_size, config.vocab_size))
    except (RuntimeError, ValueError, ImportError, NotImplementedError) as error:
        raise InputError(
            f"This {config.model_type} model cannot take packed documents here. Leave pack= out. "
            f"It says: {error}"
        ) from error
    if has_leak:
        raise InputError(
            f"This {config.model_type} model lets packed documents see each other: a document's "
            "logits depend on the one before it. Leave pack= out."
        )


def make_trainer(
    kind: Any,
    trained: Rows | Mixture,
    evaluated: Rows | Mixture | None,
    model: Any,
    args: Any,
    arguments: dict[str, Any],
) -> Any:
    views = [*trained.feed.views, *(() if evaluated is None else evaluated.feed.views)]
    views.sort(key=lambda view: not view.manifest.tokenizer_files)  # the first one's is used
    folder, manifest = views[0].output, views[0].manifest
    _require_one_format(views)
    family = _family(kind, folder, manifest)
    args = _configured(family, args, max(view.options.seq_len for view in views))
    for name, rows in (("train_dataset", trained), ("eval_dataset", evaluated)):
        if rows is not None and name in arguments:
            raise InputError(f"trainer() makes the {name} from the output. Name its split.")
    arguments["train_dataset"] = _training_table(trained, family, args)
    if isinstance(evaluated, Mixture):
        sources = evaluated.feed.sources
        arguments["eval_dataset"] = {name: rows.to_hf() for name, rows in sources.items()}
    elif evaluated is not None:
        arguments["eval_dataset"] = evaluated.to_hf()
    if manifest.tokenizer_files and "processing_class" not in arguments:
        from transformers import AutoTokenizer

        arguments["processing_class"] = AutoTokenizer.from_pretrained(folder.tokenizer)
    if mixin := {"DPO": _AsPrepared, "KTO": _AsPrepared, "GRPO": _AsPrompted}.get(family):
        for name, value in vars(mixin).items():
            if inspect.isfunction(value) and not hasattr(kind, name):
                raise InputError(
                    f"This TRL's {family}Trainer has no {name}. prepkit needs TRL 1.20."
                )
        kind = type(kind.__name__, (mixin, kind), {})
    kind = type(kind.__name__, (_NamingItsData, kind), {"prepkit_data": (trained, evaluated)})
    if arguments.get("peft_config") is not None:
        arguments["peft_config"] = copy.deepcopy(arguments["peft_config"])
    fitter = _Fitter(views, arguments)
    if not isinstance(model, str):
        fitter.fit(model)
    if arguments.get("ref_model") is not None:
        fitter.grow(arguments["ref_model"])
    with fitter.on_loading(family):
        made = kind(model, args=args, **arguments)
    expose_output_bias(made.model)
    _require_vocabulary(made.processing_class, manifest)
    if any(view.options.pack or view.options.positions for view in views):
        _require_no_leak(made, manifest)
    return made
