"""Finding a model on the head node: in a folder or a file, or on the Hub, for offline nodes."""

import json
import logging
import re
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from msgspec import Struct

from prepkit.errors import InputError, UnreachableError, require_extra
from prepkit.steps.context import StepContext
from prepkit.store.commit import commit_folder, discard, read_json, write_json
from prepkit.store.digest import checksum, digest, has_size, sizes_in
from prepkit.store.hub import HubFault, hub_commit, hub_errors, mirrored_model
from prepkit.store.network import names_in
from prepkit.store.waiting import still_working

log = logging.getLogger("prepkit")

LABEL_PREFIX = "__label__"
_FASTTEXT_FILES = ("*.bin", "*.ftz")
_FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")  # every such model starts with it
_CONFIG = "config.json"
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.codes", "*.jinja")
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # the first that a model has
_CONTENTS = ".contents.json"  # of a download: its files' sizes


class PinnedModel(Struct, frozen=True):
    """A classifier's files, as they were when the job was planned."""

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
        """Raise InputError unless this node sees the files as they were planned."""
        for path, size, time in self.sizes:
            if not has_size(Path(path), size) or Path(path).stat().st_mtime_ns != time:
                raise InputError(
                    f"{path}, of the model {self.name}, has changed or is not on this node. Run "
                    "the same command again."
                )


def _matching(names: list[str], patterns: tuple[str, ...]) -> list[str]:
    """Return the names that match a pattern, leaving out those in subfolders."""
    top_level = [name for name in names if "/" not in name]
    return [name for name in top_level if any(fnmatch(name, pattern) for pattern in patterns)]


def _needed_files(names: list[str], model: str) -> list[str]:
    """Return those files of a repository or a folder that are needed to load its model."""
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


def _is_complete(folder: Path) -> bool:
    """Return whether a download still has all its files, at their full sizes."""
    sizes = read_json(folder / _CONTENTS, dict[str, int])
    if not sizes:
        return False
    return all(has_size(folder / name, size) for name, size in sizes.items())


def _download(repo: str, commit: str, file: str, target: Path) -> None:
    """Fetch one file of a Hub repository into a folder, or all the model's if `file` is empty."""
    from huggingface_hub import HfApi, hf_hub_download

    log.info("Fetching the model %s", repo)
    names = [file]
    if not file:
        with hub_errors(repo):
            all_names = HfApi().list_repo_files(repo, revision=commit)
        names = _needed_files(all_names, repo)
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
        commit_folder(folder, target, lambda: _is_complete(target))


def _from_hub(name: str, flag: str, context: StepContext) -> Path:
    """Return where the model ORG/NAME[/FILE] is on disk, after fetching it if need be."""
    match = re.fullmatch(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:/(.+))?", name)
    if not match:
        raise InputError(f"{flag}: the model {name} is not a file, a folder or a name on the Hub.")
    repo, file = match.groups("")
    mirror = context.data.mirror
    if mirror:  # it may have only the model's tokenizer, which will not do
        mirrored = mirrored_model(mirror, repo) / file
        if mirrored.is_file() or _matching(list(names_in(mirrored)), _WEIGHTS + _FASTTEXT_FILES):
            return mirrored
    models = context.data.save_dir.models
    prefix = f"{repo.rpartition('/')[2]}-{digest(name)[:8]}"
    commit = hub_commit(repo, "model", waits=True)
    if isinstance(commit, HubFault):
        earlier = [] if commit.answered else list(filter(_is_complete, models.glob(f"{prefix}-*")))
        if not earlier:
            raise UnreachableError(
                f"{flag}: the model {name} is not a file or a folder, and {commit.reason}."
            )
        log.warning("Using the last download of %s, as %s.", name, commit.reason)
        return max(earlier, key=lambda folder: folder.stat().st_mtime)
    target = models / f"{prefix}-{commit[:12]}"
    if not _is_complete(target):
        _download(repo, commit, file, target)
    return target


def _fasttext_labels(path: Path, name: str) -> list[str]:
    """Return a fastText classifier's labels, or raise InputError if the file is not one."""
    require_extra("fasttext", "A fastText model", "fasttext-community")
    import fasttext

    with path.open("rb") as file:
        is_model = file.read(len(_FASTTEXT_MAGIC)) == _FASTTEXT_MAGIC
    try:
        model = fasttext.load_model(str(path)) if is_model else None
    except (ValueError, MemoryError, RuntimeError):
        model = None
    if not (model and all(label.startswith(LABEL_PREFIX) for label in model.get_labels())):
        raise InputError(f"{name} is not a fastText classifier, or is cut short.")
    return [label.removeprefix(LABEL_PREFIX) for label in model.get_labels()]


def _classifier_labels(folder: Path, name: str) -> list[str]:
    """Return a transformers classifier's labels, or raise InputError if it cannot be run."""
    try:
        config = json.loads((folder / _CONFIG).read_bytes())
    except ValueError as error:
        raise InputError(f"The {_CONFIG} of {name} is not JSON ({error}).") from None
    architectures = config.get("architectures") or ["model with no architecture"]
    if "auto_map" in config:
        raise InputError(f"{name} needs code of its own, which prepkit does not run. Use --map.")
    if not architectures[0].endswith("ForSequenceClassification"):
        raise InputError(f"{name} is a {architectures[0]}, not a sequence classifier.")
    if not any(folder.glob("*token*")) and not any(folder.glob("vocab.*")):
        raise InputError(
            f"{name} has no tokenizer. Save the model's own there with save_pretrained."
        )
    labels = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    return [labels[number] for number in sorted(labels, key=int)]


class _ModelFacts(Struct):
    """What is slow to learn from a model's files, and so is cached."""

    digest: str
    labels: list[str]


def pin_model(name: str, flag: str, context: StepContext) -> PinnedModel:
    """Find the classifier that a path or a Hub name stands for, or raise InputError.

    Its files are hashed only once for each version of them.
    """
    location = Path(name).expanduser()
    if not location.exists():
        location = _from_hub(name, flag, context)
    location = location.resolve()
    files = [location]
    if location.is_dir():
        names = sorted(path.name for path in location.iterdir() if not path.name.startswith("."))
        files = [location / file for file in _needed_files(names, name)]
    is_fasttext = len(files) == 1
    statuses = {str(file.resolve()): file.stat() for file in files}
    sizes = tuple((path, status.st_size, status.st_mtime_ns) for path, status in statuses.items())
    version = digest("model", sizes, [status.st_ctime_ns for status in statuses.values()])
    cache_path = context.data.save_dir.scans / f"{version[:32]}.json"
    facts = read_json(cache_path, _ModelFacts)
    if facts is None:
        with still_working(f"reading {name}"):
            if is_fasttext:
                labels = _fasttext_labels(files[0], name)
            else:
                labels = _classifier_labels(location, name)
            facts = _ModelFacts(digest(list(map(checksum, files))), labels)
        write_json(cache_path, facts)
    return PinnedModel(
        name=name,
        path=str(files[0] if is_fasttext else location),
        digest=facts.digest,
        is_fasttext=is_fasttext,
        labels=tuple(facts.labels),
        sizes=sizes,
    )
