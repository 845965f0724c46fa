"""Planning a user's files and reading their records, with no tokenizer."""

from pathlib import Path

from prepkit.job.options import DatasetOptions, Job
from prepkit.plan.dataset_steps import DatasetSteps
from prepkit.plan.inputs import PlanContext
from prepkit.plan.user_datasets import user_dataset
from prepkit.sources.documents import SourceDocuments, bad_record
from prepkit.store.paths import SaveDir
from support import ROOT

INPUTS = ROOT / "tests" / "inputs"


def save_files(folder, contents):
    for name, content in contents.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(folder)


def records_by_split(folder, recipe, data=None, slice_bytes=1 << 20, **options):
    """Return the fields of every record of some paths, or else of the folder."""
    context = PlanContext(SaveDir.at(Path(folder, ".saved")), None, slice_bytes)
    paths = [str(Path(folder, path)) for path in data or [""]]
    options = DatasetOptions(data=paths, recipe=recipe, **options)
    dataset = user_dataset(options, context, DatasetSteps(Job(), context, []), download=False)
    splits = {}
    for split, slices in dataset.splits.items():
        splits[split] = []
        for sized in slices:
            for batch in SourceDocuments(sized.slice, None, context.save_dir.cuts).batches():
                for record, content in zip(batch.records, batch.contents, strict=True):
                    if isinstance(content, dict):
                        splits[split].append(content)
                    else:
                        bad_record(record, content, skip_bad=bool(options.skip_bad))
    return splits


def records_of(*arguments, **options):
    return records_by_split(*arguments, **options)["train"]
