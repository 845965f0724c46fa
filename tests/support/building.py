"""A whole job in this process, which takes milliseconds where a worker pool takes a second."""

import dataclasses
import re
import shlex
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

from prepkit.api import _read_options
from prepkit.cli import app
from prepkit.errors import InputError, RecordError
from prepkit.job.options import overlay
from prepkit.launch.start import plan_job
from prepkit.sources.documents import bad_record
from prepkit.sources.fields.parsing import fields_of
from prepkit.sources.read import SliceReader
from prepkit.stages import encoders
from prepkit.store.manifest import read_manifest
from support import TOKENIZERS, as_tuple, stored, write_jsonl


def advised(message):
    """The first flags that a message advises, as the command line would take them."""
    flags = re.search(
        r"(?:read with|records are:|Add it:|give|Give) (--.*?)(?:, or| or --|; if| if so|\.$|$)",
        message,
    )
    _, bound, _ = app.parse_args(["run", *shlex.split(flags[1])], exit_on_error=False)
    return bound.arguments["what"]


def examples_of(given, split, cuts):
    """What a planned dataset's recipe makes of each record, short of tokenizing."""
    examples = []
    for sized in given.splits[split]:
        for record in SliceReader(sized.slice, given.recipe.fields, cuts):
            try:
                examples.append(as_tuple(given.recipe.read(fields_of(record))))
            except RecordError as error:
                bad_record(record, error, skip_bad=given.read_options.skip_bad)
    return examples


class Builder:
    def __init__(self, folder, save_dir):
        self._folder = folder
        self.save_dir = save_dir
        self._numbers = count()
        self._encoders = {}

    def job(self, job):
        """Build a whole job, with engines however little text it has, and return its plan."""
        with patch.multiple(encoders, MAX_LOADED=100, MIN_ENGINE_BYTES=0, _loaded=self._encoders):
            planned = plan_job(job)
            planned.build_in_process()
        return planned.plan

    def __call__(self, recipe, data, model="smollm2", follow=None, **options):
        """`data` is records or paths. `follow` is a message whose advice is taken."""
        name = options.pop("name", None) or f"d{next(self._numbers)}"
        if isinstance(data, list):
            data = write_jsonl(self._folder / f"{name}.jsonl", data)
        tokenizer = TOKENIZERS.get(model, str(model))
        given = {"data": data, "recipe": recipe, "name": name, "save_dir": self.save_dir}
        job, _ = _read_options(None, given | options)
        job = dataclasses.replace(job, tokenizer=model and tokenizer)
        plan = self.job(overlay(job, advised(follow)) if follow else job)
        (output,) = plan.outputs
        path = plan.output_dir(output).root
        manifest = read_manifest(plan.output_dir(output))
        columns = stored(path)
        return SimpleNamespace(
            path=path,
            manifest=manifest,
            built=len(list(plan.missing_parts())),
            warnings="\n".join(manifest.warnings),
            columns=columns,
            rows=[
                dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
            ],
        )

    def refusal(self, *arguments, **options):
        try:
            self(*arguments, **options)
        except InputError as error:
            return str(error)
        raise AssertionError("it was not refused")

    def following_advice(self, *arguments, **options):
        message = self.refusal(*arguments, **options)
        assert "--skip-bad" not in message
        return self(*arguments, follow=message, **options)
