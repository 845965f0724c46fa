"""Made-up web pages, and WARC files of them."""

import gzip

from support import DATA

WEB = DATA / "web"


def page(text):
    paragraphs = "".join(f"<p>{line}</p>" for line in text.split("\n"))
    menu = '<nav><a href="/">Home</a> <a href="/about">About</a></nav>'
    return f"<!DOCTYPE html><html><body>{menu}<article>{paragraphs}</article></body></html>"


def record(kind, block, url="https://example.org/", date="2024-05-18T01:58:10Z", media=None):
    media = media or f"application/http; msgtype={kind}"
    head = (
        f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: {url}\r\nWARC-Date: {date}\r\n"
        f"Content-Type: {media}\r\nContent-Length: {len(block)}\r\n\r\n"
    )
    return head.encode() + block + b"\r\n\r\n"


def response(body, *headers, status="200 OK", media="text/html; charset=utf-8", **more):
    lines = [f"HTTP/1.1 {status}", f"Content-Type: {media}", *headers, "", ""]
    content = body.encode() if isinstance(body, str) else body
    return record("response", "\r\n".join(lines).encode() + content, **more)


def write_warc(path, records, *, as_one_stream=False):
    if path.suffix == ".gz":
        members = [b"".join(records)] if as_one_stream else records
        records = [gzip.compress(member, mtime=0) for member in members]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"".join(records))
    return path


def train_fasttext(folder, examples):
    """`examples` has the texts of each label."""
    import fasttext

    lines = [f"__label__{label} {text}" for label, texts in examples.items() for text in texts]
    (folder / "train.txt").write_text("\n".join(sorted(lines, key=lambda line: line[::-1])) + "\n")
    settings = {"epoch": 30, "dim": 16, "lr": 0.5, "thread": 11, "verbose": 0}
    fasttext.train_supervised(str(folder / "train.txt"), **settings).save_model(
        str(folder / "m.bin")
    )
    return folder / "m.bin"
