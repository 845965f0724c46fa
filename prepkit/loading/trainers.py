"""`prepkit.trainer`: TRL's trainers on exactly the ids of an output or a mixture."""

import copy
from typing import Any

from prepkit.errors import InputError
from prepkit.loading.added_tokens import EmbeddingFitter, expose_output_bias
from prepkit.loading.architecture import miniature
from prepkit.loading.dataset import SplitDataset
from prepkit.loading.leaks import leaks
from prepkit.loading.mixture import Mixture
from prepkit.loading.model_types import NEEDING_FLAT_ROWS
from prepkit.loading.trl_hooks import on_model_loaded, subclass_for
from prepkit.loading.views import View
from prepkit.store.digest import vocabulary_digest
from prepkit.store.manifest import Manifest
from prepkit.store.paths import OutputDir

# For each family of trainers, the recipes whose outputs it takes. The first is the usual one.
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


def _require_one_format(views: list[View]) -> None:
    """Refuse sources that a trainer, and the model that it saves, could not treat alike."""
    recipes = {view.manifest.recipe["name"]: view.manifest.task for view in views}
    if len(recipes) > 1:
        sources = " and ".join(f"{task} by {recipe}" for recipe, task in recipes.items())
        raise InputError(
            f"A trainer takes the rows of one recipe, and this mixture has several: {sources}. "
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


def _training_table(rows: SplitDataset | Mixture, family: str, args: Any) -> Any:
    """Return the `datasets` table to train on. For a schedule, make `args` keep its order."""
    if isinstance(rows, SplitDataset):
        return rows.to_hf()
    batch_size = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    if len(rows.sampler.config.schedule.steps) > 1:
        if family in ("KTO", "GRPO"):
            raise InputError(
                f"{family}Trainer orders the rows itself, so it cannot follow a schedule. Give "
                "the mixture weights."
            )
        args.train_sampling_strategy = "sequential"
    if rows.sampler.for_steps_of(batch_size).size is not None:
        return rows.to_hf(batch_size=batch_size)
    if args.max_steps <= 0:
        raise InputError(
            "This mixture has no end, so a trainer would not know its epoch. Give the trainer "
            "max_steps, or give the mixture rows, tokens, passes or another stop."
        )
    return rows.to_hf(rows=args.max_steps * batch_size, batch_size=batch_size)


def _family_of(trainer_class: Any) -> str:
    """Return which of TRL's trainers a class is or extends, such as "SFT"."""
    for base in getattr(trainer_class, "__mro__", ()):
        family: str = base.__name__.removesuffix("Trainer")
        if family in _RECIPES:
            return family
    choices = ", ".join(f"{family}Trainer" for family in _RECIPES)
    raise InputError(
        f"trainer() takes one of TRL's {choices}, or a subclass; not {trainer_class!r}."
    )


def _require_suited_recipe(family: str, folder: OutputDir, manifest: Manifest) -> None:
    recipe = manifest.recipe["name"]
    is_seq2seq = manifest.tokenizer.family == "seq2seq"
    if recipe not in _RECIPES[family] or is_seq2seq:
        model_kind = ", for a causal model" if is_seq2seq else ""
        raise InputError(
            f"{family}Trainer would misread {folder.root}, which the recipe {recipe} made with "
            f"{manifest.tokenizer.name}. Prepare it with --recipe {_RECIPES[family][0]}"
            f"{model_kind}."
        )


def _configured(family: str, args: Any, seq_len: int) -> Any:
    """Return a copy of a trainer's config, set so that the trainer leaves the rows as they are."""
    import trl

    config_class = getattr(trl, f"{family}Config")
    args = config_class() if args is None else copy.copy(args)
    if not isinstance(args, config_class):
        raise InputError(f"args must be a {config_class.__name__}, not a {type(args).__name__}.")
    if getattr(args, "packing", False):
        raise InputError("TRL's packing would prepare the rows again. Give trainer() pack=.")
    if hasattr(args, "max_length"):  # by default, TRL cuts or drops whatever is over 1,024 tokens
        if args.max_length not in (None, config_class.max_length) and args.max_length < seq_len:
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
    """Refuse a tokenizer, or a processor with one, whose ids are not those of the output."""
    prepared = manifest.tokenizer
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    if not prepared.vocabulary:
        return
    if vocabulary_digest(tokenizer.get_vocab(), prepared.vocab_size) != prepared.vocabulary:
        raise InputError(
            f"The output was prepared with {prepared.name}, and the trainer's tokenizer "
            f"({tokenizer.name_or_path}) has other ids. Prepare it with that --tokenizer."
        )


def _require_no_leak(trainer: Any, manifest: Manifest) -> None:
    """Check that a trainer's model and collator keep packed documents apart.

    For a model that needs it, the collator is first set to give one flat row.
    """
    from transformers import AutoModelForCausalLM

    model = trainer.model
    collator = trainer.data_collator
    config = model.config.get_text_config()
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    needs_autocast = "flash" in str(config._attn_implementation) and model.dtype.itemsize > 2
    if is_sharded or needs_autocast:  # so it cannot run outside a training step
        model = miniature(AutoModelForCausalLM, model.config, _attn_implementation=None)
    if config.model_type in NEEDING_FLAT_ROWS and hasattr(collator, "padding_free"):
        collator.padding_free = True
        trainer.padding_free = True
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
    trainer_class: Any,
    trained: SplitDataset | Mixture,
    evaluated: SplitDataset | Mixture | None,
    model: Any,
    args: Any,
    arguments: dict[str, Any],
) -> Any:
    """Return a trainer for these rows. `arguments` are the rest of its constructor's."""
    views = list(trained.sampler.views)
    if evaluated is not None:
        views += evaluated.sampler.views
    # The first output that has saved a tokenizer gives it to the trainer.
    views.sort(key=lambda view: not view.manifest.tokenizer_files)
    folder = views[0].output
    manifest = views[0].manifest
    _require_one_format(views)
    family = _family_of(trainer_class)
    _require_suited_recipe(family, folder, manifest)
    args = _configured(family, args, max(view.options.seq_len for view in views))
    for name, rows in (("train_dataset", trained), ("eval_dataset", evaluated)):
        if rows is not None and name in arguments:
            raise InputError(f"trainer() makes the {name} from the output. Name its split.")
    arguments["train_dataset"] = _training_table(trained, family, args)
    if isinstance(evaluated, Mixture):
        sources = evaluated.sampler.sources
        arguments["eval_dataset"] = {name: rows.to_hf() for name, rows in sources.items()}
    elif evaluated is not None:
        arguments["eval_dataset"] = evaluated.to_hf()
    if manifest.tokenizer_files and "processing_class" not in arguments:
        from transformers import AutoTokenizer

        arguments["processing_class"] = AutoTokenizer.from_pretrained(folder.tokenizer)
    trainer_class = subclass_for(trainer_class, family, trained, evaluated)

    if arguments.get("peft_config") is not None:  # the fitter may change it
        arguments["peft_config"] = copy.deepcopy(arguments["peft_config"])
    fitter = EmbeddingFitter(views, arguments.get("processing_class"), arguments.get("peft_config"))
    if not isinstance(model, str):
        fitter.fit(model)
    if arguments.get("ref_model") is not None:
        fitter.grow(arguments["ref_model"])
    with on_model_loaded(family, fitter.fit):
        trainer = trainer_class(model, args=args, **arguments)

    expose_output_bias(trainer.model)
    _require_vocabulary(trainer.processing_class, manifest)
    if any(view.options.pack or view.options.positions for view in views):
        _require_no_leak(trainer, manifest)
    return trainer
