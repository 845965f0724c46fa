"""Finding a model on the head node: in a folder or a file, or on the Hub, for offline nodes."""

import json
import logging
import re
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from msgspec import Struct

from prepkit.errors import InputError, UnreachableError, require_extra
from prepkit.steps.base import StepContext
from prepkit.store.commit import commit_folder, discard, read_json, write_json
from prepkit.store.digest import checksum, digest, has_size, sizes_in
from prepkit.store.hub import HubFault, hub_commit, hub_errors, mirrored_model
from prepkit.store.network import names_in
from prepkit.store.waiting import still_working

log = logging.getLogger("prepkit")

LABEL_PREFIX = "__label__"
_FASTTEXT_FILES = ("*.bin", "*.ftz")
_FASTTEXT_START = (793712314).to_bytes(4, "little")
_CONFIG = "config.json"
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.codes", "*.jinja")
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # the first that a model has
_CONTENTS = ".contents.json"  # of a download: its files' sizes


class Model(Struct, frozen=True):
    name: str
    path: str  # a fastText file, or a folder that transformers opens
    digest: str
    is_fasttext: bool
    labels: tuple[str, ...]
    sizes: tuple[tuple[str, int, int], ...]  # each file's path, size and time

    @property
    def megabytes(self) -> int:
        return sum(size for _, size, _ in self.sizes) >> 20

    def require_unchanged(self) -> None:
        for path, size, time in self.sizes:
            if not has_size(Path(path), size) or Path(path).stat().st_mtime_ns != time:
                raise InputError(
                    f"{path}, of the model {self.name}, has changed or is not on this node. Run "
                    "the same command again."
                )


def _matching(names: list[str], patterns: tuple[str, ...]) -> list[str]:
    return [name for name in names if "/" not in name and any(fnmatch(name, p) for p in patterns)]


def _needed_files(names: list[str], model: str) -> list[str]:
    """Choose among the files of a repository or a folder."""
    if _CONFIG in names:
        for pattern in _WEIGHTS:
            if weights := _matching(names, (pattern,)):
                return sorted([*weights, *_matching(names, _SMALL_FILES)])
    candidates = _matching(names, _FASTTEXT_FILES)
    if "model.bin" in candidates:  # GlotLID keeps its earlier versions beside it
        return ["model.bin"]
    if len(candidates) > 1:
        raise InputError(f"{model} holds several models. Name one, as {model}/{candidates[0]}.")
    if not candidates:
        raise InputError(
            f"{model} holds neither a fastText model nor the {_CONFIG} and weights of a "
            "transformers one."
        )
    return candidates


def _is_whole(folder: Path) -> bool:
    sizes = read_json(folder / _CONTENTS, dict[str, int])
    return bool(sizes) and all(has_size(folder / name, n) for name, n in (sizes or {}).items())


def _download(repo: str, commit: str, file: str, target: Path) -> None:
    from huggingface_hub import HfApi, hf_hub_download

    log.info("Fetching the model %s", repo)
    with hub_errors(repo):
        names = [file] if file else HfApi().list_repo_files(repo, revision=commit)
    names = names if file else _needed_files(names, repo)
    # The Hub's client takes flock, so it works on local disk.
    with tempfile.TemporaryDirectory(prefix="prepkit-") as scratch:
        folder = Path(scratch, "model")
        folder.mkdir()
        for name in names:
            with hub_errors(repo):
                fetched = hf_hub_download(repo, name, revision=commit, cache_dir=scratch)
            Path(fetched).resolve().rename(folder / Path(name).name)
        write_json(folder / _CONTENTS, sizes_in(folder))
        discard(target)
        commit_folder(folder, target, lambda: _is_whole(target))


def _from_hub(name: str, flag: str, context: StepContext) -> Path:
    if not (match := re.fullmatch(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:/(.+))?", name)):
        raise InputError(f"{flag}: the model {name} is no file, folder or name on the Hub.")
    repo, file = match.groups("")
    mirror = context.data.mirror
    if mirror:  # where it may have only the model's tokenizer
        mirrored = mirrored_model(mirror, repo) / file
        if mirrored.is_file() or _matching(list(names_in(mirrored)), _WEIGHTS + _FASTTEXT_FILES):
            return mirrored
    models = context.data.save_dir.models
    prefix = f"{repo.rpartition('/')[2]}-{digest(name)[:8]}"
    commit = hub_commit(repo, "model", waits=True)
    if isinstance(commit, HubFault):
        earlier = [] if commit.answered else list(filter(_is_whole, models.glob(f"{prefix}-*")))
        if not earlier:
            raise UnreachableError(
                f"{flag}: the model {name} is no file or folder, and {commit.reason}."
            )
        log.warning("Using the last download of %s, as %s.", name, commit.reason)
        return max(earlier, key=lambda folder: folder.stat().st_mtime)
    target = models / f"{prefix}-{commit[:12]}"
    if not _is_whole(target):
        _download(repo, commit, file, target)
    return target


def _fasttext_labels(path: Path, name: str) -> list[str]:
    require_extra("fasttext", "A fastText model", "fasttext-community")
    import fasttext

    with path.open("rb") as file:
        is_model = file.read(len(_FASTTEXT_START)) == _FASTTEXT_START
    try:
        model = fasttext.load_model(str(path)) if is_model else None
    except (ValueError, MemoryError, RuntimeError):
        model = None
    if not (model and all(label.startswith(LABEL_PREFIX) for label in model.get_labels())):
        raise InputError(f"{name} is no fastText classifier, or is cut short.")
    return [label.removeprefix(LABEL_PREFIX) for label in model.get_labels()]


def _classifier_labels(folder: Path, name: str) -> list[str]:
    try:
        config = json.loads((folder / _CONFIG).read_bytes())
    except ValueError as error:
        raise InputError(f"The {_CONFIG} of {name} is not JSON ({error}).") from None
    kinds = config.get("architectures") or ["model with no architecture"]
    if "auto_map" in config:
        raise InputError(f"{name} needs code of its own, which prepkit does not run. Use --map.")
    if not kinds[0].endswith("ForSequenceClassification"):
        raise InputError(f"{name} is a {kinds[0]}, and no sequence classifier.")
    if not any(folder.glob("*token*")) and not any(folder.glob("vocab.*")):
        raise InputError(
            f"{name} has no tokenizer. Save the model's own there with save_pretrained."
        )
    labels = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    return [labels[number] for number in sorted(labels, key=int)]


class _Facts(Struct):
    digest: str
    labels: list[str]


def pin_model(name: str, flag: str, context: StepContext) -> Model:
    """Raise InputError unless it is a classifier. Its files are hashed once for each version."""
    place = Path(name).expanduser()
    place = (place if place.exists() else _from_hub(name, flag, context)).resolve()
    files = [place]
    if place.is_dir():
        names = sorted(path.name for path in place.iterdir() if not path.name.startswith("."))
        files = [place / file for file in _needed_files(names, name)]
    is_fasttext = len(files) == 1
    statuses = {str(file.resolve()): file.stat() for file in files}
    sizes = tuple((path, found.st_size, found.st_mtime_ns) for path, found in statuses.items())
    version = digest("model", sizes, [found.st_ctime_ns for found in statuses.values()])
    remembered = context.data.save_dir.scans / f"{version[:32]}.json"
    if (facts := read_json(remembered, _Facts)) is None:
        with still_working(f"reading {name}"):
            labels = (
                _fasttext_labels(files[0], name) if is_fasttext else _classifier_labels(place, name)
            )
            facts = _Facts(digest(list(map(checksum, files))), labels)
        write_json(remembered, facts)
    path = files[0] if is_fasttext else place
    return Model(name, str(path), facts.digest, is_fasttext, tuple(facts.labels), sizes)
