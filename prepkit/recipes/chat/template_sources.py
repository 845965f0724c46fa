"""Finding the template that --chat-template names: a file, ChatML, or another model's."""

import re
from importlib import resources
from pathlib import Path

from prepkit.errors import InputError
from prepkit.recipes.options import TEMPLATE_SUFFIXES
from prepkit.sources.sampling import SlicedData
from prepkit.tokenize.aliases import parse_model
from prepkit.tokenize.staging import stage_tokenizers

_MODEL_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_MAX_PATH_LENGTH = 4000  # a whole template may have been given in place of its path


def _templates_of_model(name: str, data: SlicedData) -> dict[str, str]:
    try:
        (staged,) = stage_tokenizers(
            [parse_model(name)], data.save_dir, data.mirror, tries_engines=False
        ).values()
    except InputError as error:
        raise InputError(f"--chat-template {name} is neither a file nor chatml. {error}") from None
    if "default" not in staged.chat_templates:
        raise InputError(f"--chat-template {name}: that tokenizer has no chat template either.")
    return staged.chat_templates


def find_templates(name: str, data: SlicedData) -> dict[str, str]:
    """Return the sources of the templates by their names, of which one is "default"."""
    if name == "chatml":
        return {"default": resources.files(__package__).joinpath("chatml.jinja").read_text("utf-8")}
    path = Path(name[:_MAX_PATH_LENGTH]).expanduser()
    try:
        return {"default": path.read_text(encoding="utf-8-sig")}
    except (OSError, ValueError) as error:
        looks_like_model = _MODEL_NAME.fullmatch(name) and not name.endswith(TEMPLATE_SUFFIXES)
        is_hub_model = isinstance(error, FileNotFoundError) and looks_like_model
        if is_hub_model or isinstance(error, IsADirectoryError):
            return _templates_of_model(name, data)
        reason = getattr(error, "strerror", None) or "it is not UTF-8 text"
        raise InputError(
            f"Cannot read --chat-template {name[:200]}: {reason}. Name a Jinja file, chatml, or a "
            "model that has a template."
        ) from error
