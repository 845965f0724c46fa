"""An output's README, and a text export's card, which may be published and so names no folder."""

import html
import json
import re
from collections.abc import Container, Iterable
from typing import Any

import pyarrow as pa

from prepkit.errors import printable
from prepkit.store.manifest import Manifest, added_up
from prepkit.store.paths import README_MARK

_DTYPES = {"double": "float64", "float": "float32", "halffloat": "float16", "date32[day]": "date32"}
_MARKDOWN_MARK = re.compile(r"[\\`*_\[\]|~$]")
# The folders of a path or a URL that starts a value, or that follows a comma or an equals sign.
_FOLDERS = re.compile(r"(?<![^,=])(?:[\w+.-]+:/)?[~.]*/[^,]*/(?=[^/,])")
_MAX_SHOWN_PATHS = 10


def _feature(kind: pa.DataType) -> dict[str, Any]:
    """Describe a type as `datasets` reads it from a card."""
    if pa.types.is_struct(kind):
        return {"struct": _features(kind)}
    if pa.types.is_list(kind):
        inner = _feature(kind.value_type)
        return {"list": inner.get("dtype") or inner.get("struct") or inner}
    return {"dtype": _DTYPES.get(str(kind), str(kind))}


def _features(fields: Any) -> list[dict[str, Any]]:
    return [{"name": field.name} | _feature(field.type) for field in fields]


def _code(value: object) -> str:
    """Return a user's value as Markdown that shows it, and does nothing else."""
    text = html.escape(printable(" ".join(str(value).split())), quote=False)
    return "<code>" + _MARKDOWN_MARK.sub(lambda mark: f"&#{ord(mark[0])};", text) + "</code>"


def _without_folders(value: object) -> str:
    """Return a value, or a list of them, with each path cut down to its last name."""
    items = value if isinstance(value, list) else [value]
    return ", ".join(_FOLDERS.sub("", str(item)) for item in items)


def _table(header: list[str], rows: Iterable[tuple[object, ...]]) -> list[str]:
    """Return the lines of a table whose rows each have a name, and then counts or texts."""
    table = [header, ["---"] * len(header)]
    for row in rows:
        table.append([f"{cell:,}" if isinstance(cell, int) else _code(cell) for cell in row])
    return ["", *(f"| {' | '.join(cells)} |" for cells in table)]


def _front_matter(schema: pa.Schema, shards: dict[str, dict[str, int]]) -> list[str]:
    """Return the YAML lines from which `datasets` takes the files and the features."""
    data_files = [
        {"split": split, "path": re.sub(r"-\d+-of-", "-*-of-", next(iter(files)))}
        for split, files in shards.items()
    ]
    metadata = {
        "configs": [{"config_name": "default", "data_files": data_files}],
        "dataset_info": {"features": _features(schema)},
    }
    return ["---", *(f"{key}: {json.dumps(value)}" for key, value in metadata.items()), "---", ""]


def dataset_card(
    manifests: list[Manifest], schema: pa.Schema, shards: dict[str, dict[str, int]]
) -> str:
    """Return a text export's README. `shards` has each split's files, with their row counts."""
    sizes = []
    for split, files in shards.items():
        infos = [manifest.splits[split] for manifest in manifests if split in manifest.splits]
        sizes.append((split, sum(info.records for info in infos), sum(files.values()), len(files)))
    size_table = _table(["Split", "Documents read", "Documents written", "Files"], sizes)
    lines = _front_matter(schema, shards)
    if len(manifests) == 1:
        (manifest,) = manifests
        lines += [*_heading(manifest), *size_table, *_how_it_was_made(manifest, shards)]
    else:
        lines += [f"# A mixture of {len(manifests)} datasets", *size_table]
        for manifest in manifests:
            lines += ["", *_heading(manifest), *_how_it_was_made(manifest, shards)]
    return "\n".join(lines) + "\n"


def output_readme(manifest: Manifest) -> str:
    """Return the README that lies in an output."""
    lines = [README_MARK, "", *_heading(manifest, is_dated=False)]
    if manifest.layout != "text":
        lines.append(f"Its ids are those of {_code(_without_folders(manifest.tokenizer.name))}.")
    lines += _table(
        ["Split", "Records read", "Rows", "Tokens"],
        [(split, info.records, info.rows, info.tokens) for split, info in manifest.splits.items()],
    )
    opening = "`datasets.load_from_disk(FOLDER)` opens it"
    if manifest.layout != "text":
        opening += ", and `prepkit.load(FOLDER)` gives its rows for training"
    lines += ["", f"{opening}. `manifest.json` says all that is known of it."]
    lines.append("`prepkit inspect FOLDER --versions` gives the command that made it.")
    lines += [*_how_it_was_made(manifest, manifest.splits), "", README_MARK]
    return "\n".join(lines) + "\n"


def _heading(manifest: Manifest, *, is_dated: bool = True) -> list[str]:
    """Return the lines of a dataset's title, and of a paragraph that says where it came from."""
    date = f" on {manifest.created[:10]}" if is_dated else ""
    source = manifest.source
    origin = _without_folders(source.paths[:_MAX_SHOWN_PATHS]) if source.paths else source.name
    if source.revision:
        origin += f" at {source.revision}"
    lines = [f"# {_code(manifest.task)}", ""]
    if manifest.synthetic:
        lines += ["**These rows are SYNTHETIC. They are made up, and are no real data.**", ""]
    lines.append(
        f"prepkit {manifest.prepkit_version} made this dataset{date} from "
        f"{_code(origin)}, with the recipe {_code(manifest.recipe['name'])}. Its fingerprint is "
        f"{_code(manifest.fingerprint[:16])}."
    )
    if source.limit:
        lines.append(f"Only the first {source.limit:,} records of each split were read.")
    return lines


def _shown_option(name: str, value: object) -> str:
    may_hold_paths = isinstance(value, list) or name.endswith("model")
    return _without_folders(value) if may_hold_paths else str(value)


def _how_it_was_made(manifest: Manifest, splits: Container[str]) -> list[str]:
    """Return the lines that give a dataset's options, and what was taken out of these splits."""
    lines: list[str] = []
    options = [
        (name, _shown_option(name, value))
        for name, value in manifest.options.items()
        if name != "rebuild"
    ]
    if options:
        lines += ["", "## How it was made", *_table(["Option", "Value"], options)]
    dropped = added_up(info.dropped for split, info in manifest.splits.items() if split in splits)
    if dropped:
        lines += ["", "## What was dropped"]
        lines += _table(["Reason", "Documents"], dropped.most_common())
    if manifest.cleaning:
        lines += _table(
            ["Cleaning", "Texts", "Characters removed or masked"],
            [(name, info.changes, info.characters) for name, info in manifest.cleaning.items()],
        )
    if manifest.benchmarks:
        lines += _table(
            ["Benchmark", "Items", "Found and removed", "Too short to look for"],
            [
                (_without_folders(name), info.items, info.found, info.too_short)
                for name, info in manifest.benchmarks.items()
            ],
        )
    return lines
