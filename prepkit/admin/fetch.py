"""Making a mirror: the tasks' files and the tokenizers' files, for a site with no network."""

import logging
import re
from pathlib import Path

from prepkit.errors import UnreachableError
from prepkit.job import choices
from prepkit.job.options import Job, check_ranges
from prepkit.plan.task_inputs import shard_count
from prepkit.sources.benchmarks.mirror import fill_mirror
from prepkit.store.commit import new_file, require_writable, temporary_folder
from prepkit.store.hub import hub_errors, hub_fault, mirrored_model, read_file

log = logging.getLogger("prepkit")

# What AutoTokenizer may read, and no weights.
_TOKENIZER_FILE = re.compile(
    r"(config|special_tokens_map|added_tokens|chat_template)\.(json|jinja)"
    r"|[^/]*(token|vocab|merges|spiece|sentencepiece|bpe|dict|tekken)[^/]*(?<!\.bin)(?<!\.safetensors)"
    r"|[^/]*\.(spm|model)"
)


def _fetch_tokenizer(repo: str, mirror: Path) -> None:
    """Download a Hub model's tokenizer into the mirror, unless it is there already."""
    from huggingface_hub import HfApi

    target = mirrored_model(mirror, repo)
    if target.is_dir():
        return
    if fault := hub_fault(repo, "model"):
        raise UnreachableError(f"Cannot get the tokenizer {repo}: {fault.reason}.")
    with hub_errors(repo):
        info = HfApi().model_info(repo)
    with temporary_folder(target) as folder:
        for file in info.siblings or []:
            if _TOKENIZER_FILE.fullmatch(file.rfilename):
                log.info("Downloading %s/%s", repo, file.rfilename)
                with new_file(folder / file.rfilename) as path:
                    path.write_bytes(read_file(repo, "model", info.sha, file.rfilename))
        folder.rename(target)


def fetch(job: Job, mirror: Path) -> list[str]:
    """Download what the mirror lacks, and name what it now holds for the job."""
    check_ranges(job)
    tasks = choices.chosen_tasks(job, datasets=[])
    repos = [model.name for model in choices.chosen_models(job) if not model.is_folder]
    require_writable(mirror)
    for task in tasks:
        fill_mirror(task.source, mirror, shard_count(task, job))
    for repo in repos:
        _fetch_tokenizer(repo, mirror)
    return [*(task.source.name for task in tasks), *repos]
