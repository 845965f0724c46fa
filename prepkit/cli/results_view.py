"""What is shown at the end: where the finished outputs are, and how their check went."""

from pathlib import Path

from rich.text import Text

from prepkit.cli.terminal import line, say, warn
from prepkit.errors import counted
from prepkit.launch.status.monitor import Status
from prepkit.store.index import kept_version, sealed_version
from prepkit.store.manifest import Manifest
from prepkit.store.paths import OutputDir
from prepkit.store.reports import CheckReport
from prepkit.store.switch import last_manifest

_MAX_LISTED_OUTPUTS = 12


def _ready_line(where: str, manifests: list[Manifest]) -> Text:
    splits = [split for manifest in manifests for split in manifest.splits.values()]
    rows = counted(sum(split.rows for split in splits), "row")
    if len(manifests) == 1 and len(splits) > 1:
        by_split = (f"{name} {split.rows:,}" for name, split in manifests[0].splits.items())
        rows += f" ({', '.join(by_split)})"
    tokens = sum(split.tokens for split in splits)
    characters = sum(split.counts.get("characters", 0) for split in splits)
    is_text = characters and not tokens
    size = counted(characters, "character") if is_text else counted(tokens, "token")
    return line(f"Ready: {rows}, {size}: ", (where, "bold"))


def ready_outputs(status: Status, save_dir: str) -> list[Text]:
    """Return lines on what a run's finished outputs hold, and where they are."""
    manifests = {}
    for output in status.outputs:
        if output.state == "done":
            folder = OutputDir(Path(output.path))
            if manifest := kept_version(folder, sealed_version(folder)) or last_manifest(folder):
                manifests[output.path] = manifest
    if len(manifests) > _MAX_LISTED_OUTPUTS:
        return [_ready_line(f"{len(manifests)} outputs in {save_dir}", list(manifests.values()))]
    return [_ready_line(path, [manifest]) for path, manifest in manifests.items()]


def show_check(report: CheckReport) -> None:
    for output in report.outputs:
        if output.problem:
            warn(f"FAILED {output.path}: {output.problem}")
            continue
        say(f"ok {output.path}{' (SYNTHETIC)' if output.synthetic else ''}")
        for split in output.splits:
            say(
                f"  {split.split} ({split.format}): {counted(split.rows, 'row')}, "
                f"{split.batches_per_second:,.0f} batches/s, {split.tokens_per_second:,.0f} "
                "tokens/s"
            )
            say("    " + ", ".join(f"{name} {kind}" for name, kind in split.tensors.items()))
        for proof in output.proofs:
            say(f"  On the model: {proof}")
    if report.gpu_not_checked:
        say(f"Checked on {report.device}. GPU not checked: {report.gpu_not_checked}.")
    else:
        say(f"Checked on the GPU: {report.device}.")
