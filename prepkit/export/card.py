"""An output's README, and a text export's card, which may be published and so names no folder."""

import html
import json
import re
from typing import Any

import pyarrow as pa

from prepkit.errors import printable
from prepkit.store.manifest import Manifest, added_up
from prepkit.store.paths import README_MARK

_DTYPES = {"double": "float64", "float": "float32", "halffloat": "float16", "date32[day]": "date32"}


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
    return "<code>" + re.sub(r"[\\`*_\[\]|~$]", lambda mark: f"&#{ord(mark[0])};", text) + "</code>"


def _without_folders(value: object) -> str:
    places = value if isinstance(value, list) else [value]
    return ", ".join(
        re.sub(r"(?<![^,=])(?:[\w+.-]+:/)?[~.]*/[^,]*/(?=[^/,])", "", str(p)) for p in places
    )


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    return ["", *(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])]


def dataset_card(
    manifests: list[Manifest], schema: pa.Schema, shards: dict[str, dict[str, int]]
) -> str:
    """`shards` has each split's files, with their rows."""
    patterns = {
        split: re.sub(r"-\d+-of-", "-*-of-", next(iter(files))) for split, files in shards.items()
    }
    data_files = [{"split": split, "path": pattern} for split, pattern in patterns.items()]
    metadata = {
        "configs": [{"config_name": "default", "data_files": data_files}],
        "dataset_info": {"features": _features(schema)},
    }
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in metadata.items()), "---", ""]
    read = {s: sum(m.splits[s].records for m in manifests if s in m.splits) for s in shards}
    sizes = _table(
        ["Split", "Documents read", "Documents written", "Files"],
        [
            [_code(split), f"{read[split]:,}", f"{sum(files.values()):,}", f"{len(files):,}"]
            for split, files in shards.items()
        ],
    )
    if len(manifests) == 1:
        lines += [*_origin(manifests[0]), *sizes, *_making(manifests[0], list(shards))]
    else:
        lines += [f"# A mixture of {len(manifests)} datasets", *sizes]
        for manifest in manifests:
            lines += ["", *_origin(manifest), *_making(manifest, list(shards))]
    return "\n".join(lines) + "\n"


def output_readme(manifest: Manifest) -> str:
    lines = [README_MARK, "", *_origin(manifest, is_dated=False)]
    if manifest.layout != "text":
        lines.append(f"Its ids are those of {_code(_without_folders(manifest.tokenizer.name))}.")
    lines += _table(
        ["Split", "Records read", "Rows", "Tokens"],
        [
            [_code(split), f"{info.records:,}", f"{info.rows:,}", f"{info.tokens:,}"]
            for split, info in manifest.splits.items()
        ],
    )
    opening = "`datasets.load_from_disk(FOLDER)` opens it"
    if manifest.layout != "text":
        opening += ", and `prepkit.load(FOLDER)` gives its rows for training"
    lines += ["", f"{opening}. `manifest.json` says all that is known of it."]
    lines.append("`prepkit inspect FOLDER --versions` gives the command that made it.")
    return "\n".join([*lines, *_making(manifest, list(manifest.splits)), "", README_MARK]) + "\n"


def _origin(manifest: Manifest, *, is_dated: bool = True) -> list[str]:
    date = f" on {manifest.created[:10]}" if is_dated else ""
    source = manifest.source
    origin = _without_folders(source.paths[:10]) if source.paths else source.name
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


def _making(manifest: Manifest, split_names: list[str]) -> list[str]:
    splits = {name: info for name, info in manifest.splits.items() if name in split_names}
    lines: list[str] = []
    if options := {name: value for name, value in manifest.options.items() if name != "rebuild"}:
        lines += ["", "## How it was made"]
        lines += _table(
            ["Option", "Value"],
            [
                [
                    _code(n),
                    _code(_without_folders(v) if isinstance(v, list) or n.endswith("model") else v),
                ]
                for n, v in options.items()
            ],
        )
    if dropped := added_up(info.dropped for info in splits.values()):
        lines += ["", "## What was dropped"]
        lines += _table(
            ["Reason", "Documents"], [[_code(r), f"{n:,}"] for r, n in dropped.most_common()]
        )
    if manifest.cleaning:
        lines += _table(
            ["Cleaning", "Texts", "Characters removed or masked"],
            [
                [_code(n), f"{c.changes:,}", f"{c.characters:,}"]
                for n, c in manifest.cleaning.items()
            ],
        )
    if manifest.benchmarks:
        lines += _table(
            ["Benchmark", "Items", "Found and removed", "Too short to look for"],
            [
                [
                    _code(_without_folders(name)),
                    f"{info.items:,}",
                    f"{info.found:,}",
                    f"{info.too_short:,}",
                ]
                for name, info in manifest.benchmarks.items()
            ],
        )
    return lines
