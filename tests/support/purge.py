"""A job that leaves every kind of file in its save folder, and what scratch does to files."""

import gzip
import json
import re

from support import prose, write_jsonl

HARMS = {
    "lost": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
}


def varied_job(folder):
    """Documents with an empty one, a file that needs the cut stage, and classes to scan for."""
    texts = [*prose(20), "", *prose(20, 20)]
    plain = write_jsonl(folder / "text/a.jsonl", texts)
    packed = gzip.compress(plain.read_bytes(), compresslevel=0, mtime=0)
    (folder / "text/b.jsonl.gz").write_bytes(packed)
    rows = [{"text": text, "label": "ab"[n % 2]} for n, text in enumerate(prose(12))]
    write_jsonl(folder / "classes.jsonl", rows)
    (folder / "job.toml").write_text("""
models = "bert"
format = "arrow,pt"
slice_mb = 0.004
[[datasets]]
data = "text"
recipe = "mlm"
[[datasets]]
data = "classes.jsonl"
recipe = "classify"
""")
    return folder / "job.toml"


def kind_of(path, root):
    """A file's place with the hashes and numbers taken out."""
    return re.sub(r"[0-9a-f]{12,}|[0-9]+", "#", str(path.relative_to(root)))


def content(root):
    """Every file of every output, but for the time and the command that sealed it."""
    files = (
        path for path in root.glob("[!.]*/**/*") if path.is_file() and path.suffix != ".command"
    )
    found = {str(p.relative_to(root)): p.read_bytes() for p in files if "/.tmp-" not in str(p)}
    for name in (name for name in found if name.endswith("manifest.json")):
        found[name] = json.loads(found[name]) | {"created": None}
    return found
