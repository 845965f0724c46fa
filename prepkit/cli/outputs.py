"""prepkit inspect, dropped, preview and check"""

from json import dumps
from pathlib import Path

import msgspec

from prepkit.cli import outputs_view
from prepkit.cli.results_view import show_check
from prepkit.cli.start import JobFlags
from prepkit.cli.targets import for_job_file, outputs_of, targets_of
from prepkit.cli.terminal import say, show
from prepkit.cli.training_step import records_of_step
from prepkit.errors import InputError, require_at_least, unknown
from prepkit.job.job_file import combine
from prepkit.job.options import Job, Slurm
from prepkit.loading.views import open_view
from prepkit.review.dropped import chosen_reasons, dropped_records
from prepkit.review.facts import DecodedRow, facts_of, main_split
from prepkit.review.preview import preview_job
from prepkit.review.samples import find_tokenizer, samples_of, text_samples
from prepkit.review.versions import versions_of
from prepkit.sources.fields.lookup import split_commas
from prepkit.store.index import brief_manifest
from prepkit.store.integrity import find_damage
from prepkit.store.manifest import Manifest, added_up, read_manifest
from prepkit.store.paths import OutputDir

_EXAMPLES_PER_REASON = 5


def _print_json(value: object) -> None:
    print(dumps(msgspec.to_builtins(value)))


def _show_versions(outputs: list[OutputDir], *, json: bool) -> None:
    for output in outputs:
        history = versions_of(output)
        if json:
            _print_json({"path": str(output.root), "versions": history})
        else:
            show(outputs_view.versions(output, history))


def _show_overview(outputs: list[OutputDir]) -> int:
    """Show a line for each output, and return 1 if any is damaged."""
    manifests = {output: brief_manifest(output) for output in outputs}
    damage = {output: find_damage(output, manifest) for output, manifest in manifests.items()}
    show(outputs_view.overview(manifests, damage))
    return 1 if any(damage.values()) else 0


def _decoded_rows(
    output: OutputDir,
    manifest: Manifest,
    split: str,
    rows: range,
    *,
    tokenizer: str | None,
    seq_len: int | None,
    pack: str | None,
) -> list[DecodedRow]:
    if manifest.layout == "text":
        return text_samples(output, manifest, split, rows)
    view = open_view(output, manifest, split, seq_len=seq_len, pack=pack)
    reference, _ = find_tokenizer(output, manifest, tokenizer)
    return samples_of(view, split, rows, reference.decode)


def inspect(
    outputs: list[Path] | None = None,
    /,
    *,
    split: str | None = None,
    rows: int = 0,
    start: int = 0,
    versions: bool = False,
    tokenizer: str | None = None,
    step: int | None = None,
    state: Path | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    seq_len: int | None = None,
    pack: str | None = None,
    model: str | None = None,
    save_dir: str | None = None,
    json: bool = False,
) -> int:
    """Show what an output is, and whether to trust it. The exit status is 1 if it is damaged.

    Example: prepkit inspect prepared_benchmark_data/bert/glue_sst2 --rows 3

    Args:
        outputs: Outputs, each SAVE_DIR/<model>/<task>. A save folder or job file gives a table.
        split: The split to show in detail. Default: the first.
        rows: Decode this many training rows, each with the file and line that it came from.
        start: The first row to decode. Default: 0.
        versions: List the versions that it still has, and what changed from each to the next.
        tokenizer: Where the output's tokenizer is now, if the output or it has moved.
        step: List every record of this training step, from 0. It takes a job file with a [mix] too.
        state: For --step: a loader's state_dict() as JSON, which says how the run was loaded.
        batch_size: For --step with no state: the rows in a step of all ranks.
        seed: For --step with no state: the loader's seed. Default: 0.
        seq_len: The length of blocks or packed rows, as it was given to prepkit.load.
        pack: The packing, as it was given to prepkit.load.
        model: For --step on a job file with several tokenizers: which one, such as gpt2.
        save_dir: The save folder, also of a job file. Default: ./prepared_benchmark_data.
        json: Print JSON, for scripts: one object a line, an output each.
    """

    require_at_least(0, **{"--rows": rows, "--start": start})
    targets = targets_of(outputs, save_dir)
    if step is not None:
        records = records_of_step(
            targets,
            step,
            split=split or "train",
            state_file=state,
            batch_size=batch_size,
            seed=seed,
            row_shape={"seq_len": seq_len, "pack": pack},
            job_options=for_job_file(targets[0], model=model, save_dir=save_dir),
        )
        if json:
            for record in records:
                print(dumps(record))
        else:
            show(outputs_view.training_step(records))
        return 0
    if state or batch_size or model or seed is not None:
        raise InputError("--state, --batch-size, --seed and --model go with --step.")
    if (seq_len or pack) and not rows:
        raise InputError("--seq-len and --pack go with --rows or --step.")
    folders = outputs_of(targets, save_dir)
    if versions:
        if rows or split:
            raise InputError("--versions takes no --rows or --split.")
        _show_versions(folders, json=json)
        return 0
    all_were_named = all(folder.root in targets for folder in folders)
    if not (all_were_named or json or rows or split):
        return _show_overview(folders)

    exit_status = 0
    for index, output in enumerate(folders):
        manifest = read_manifest(output)
        split_name = split or main_split(manifest)
        if split_name not in manifest.splits:
            raise unknown("split", split_name, manifest.splits)
        damage = find_damage(output, manifest)
        facts = facts_of(output, manifest, split_name, damage)
        if damage:
            exit_status = 1
        elif rows:
            samples = _decoded_rows(
                output,
                manifest,
                split_name,
                range(start, start + rows),
                tokenizer=tokenizer,
                seq_len=seq_len,
                pack=pack,
            )
            facts = msgspec.structs.replace(facts, samples=samples)
        if json:
            _print_json(facts)
        else:
            if index > 0:
                say()
            show(outputs_view.inspection(facts, split_name))
    return exit_status


def dropped(
    output: Path,
    /,
    *,
    reason: list[str] | None = None,
    split: str | None = None,
    limit: int | None = None,
    json: bool = False,
) -> None:
    """Show the records that gave no row, each beside the record, item or rule that caused it.

    Example: prepkit dropped prepared_benchmark_data/gpt2/corpus --reason near_duplicate

    Args:
        output: A sealed output, SAVE_DIR/<model>/<task>.
        reason: Only these reasons, as A,B. gopher and fineweb stand for all of their rules.
        split: Only this split.
        limit: Show at most this many. Default: 5 for each reason, or all with --json.
        json: Print JSON, for scripts: one object a line, a record each.
    """

    require_at_least(1, **{"--limit": limit})
    folder = OutputDir(output.resolve())
    manifest = read_manifest(folder)
    if split and split not in manifest.splits:
        raise unknown("split", split, manifest.splits)
    splits = [split] if split else list(manifest.splits)
    counts = added_up(manifest.splits[name].dropped for name in splits)
    reasons = chosen_reasons(split_commas(reason), counts)
    if json:
        for record in dropped_records(folder, manifest, splits, set(reasons), limit):
            _print_json(record)
        return
    if not reasons:
        say("No record was dropped for that reason." if reason else "No record was dropped.")
    for name in reasons:
        example_count = min(limit or _EXAMPLES_PER_REASON, counts[name])
        examples = dropped_records(folder, manifest, splits, {name}, example_count)
        show(outputs_view.dropped(name, counts[name], list(examples)))


def preview(job_file: Path | None = None, /, *, what: JobFlags = None, rows: int = 3) -> None:
    """Run the real pipeline on the first 200 records, or --limit, and show what is trained.

    It queues no job and writes no output.

    Example: prepkit preview --data chats.jsonl --recipe sft --models llama

    Args:
        job_file: A TOML job file. Flags beat it.
        rows: Rows to print. Default: 3.
    """

    require_at_least(0, **{"--rows": rows})
    job, _ = combine(job_file, what or Job(), Slurm())
    for index, facts in enumerate(preview_job(job, rows, job_file)):
        if index > 0:
            say()
        show(outputs_view.preview(facts))


def check(
    outputs: list[Path],
    /,
    *,
    device: str | None = None,
    model: str | None = None,
    batch_size: int = 16,
) -> int:
    """Verify outputs' checksums, and read their batches into an embedding on a device.

    Example: prepkit check prepared_benchmark_data/bert/* --device cuda

    Args:
        outputs: Sealed outputs, each SAVE_DIR/<model>/<task>.
        device: cpu, cuda or cuda:N. Default: a GPU if there is one.
        model: A Hub name or folder. Prove the vocabulary, loss, end token and packing on it.
        batch_size: Rows in a batch. Default: 16.
    """

    require_at_least(1, **{"--batch-size": batch_size})
    for path in outputs:  # a wrong path is refused before the seconds that importing torch takes
        read_manifest(OutputDir(path))

    from prepkit.loading.check import check_outputs

    if model:
        from prepkit.loading.model_check import require_model

        require_model(model)
    report = check_outputs(outputs, batch_size, device, model=model)
    show_check(report)
    return 0 if report.passed else 1
