"""HTTP servers on loopback: a stand-in Hub, a file server, and a proxy that injects failures."""

import hashlib
import http.client
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
PAGE = 25


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=(), length=None):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": length or len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_file(self, path, headers=None):
        data = path.read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'} | (headers or {})
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.reply(206, data[int(span[1]) : int(span[2] or len(data)) + 1], headers)
        return self.reply(200, data, headers)

    def do_GET(self):
        self.server.requests.append(self.path)
        self.answer(unquote(urlsplit(self.path).path))

    do_HEAD = do_POST = do_GET


class Hub(Handler):
    """Serves `server.root`, laid out as a mirror, through the Hub's API.

    Trees come in pages, and large files by a redirect. The server may have a `commit`, and
    `faults`: a part of a path, and "limit" or "cut" for the next request that has it.
    """

    def _fault(self, path):
        faults = vars(self.server).setdefault("faults", [])
        found = next((fault for fault in faults if fault[0] in path), None)
        return found and faults.pop(faults.index(found))[1]

    def _store(self, path, fault):
        self.server.fetched.append((path.name, self.headers.get("Range")))
        if fault == "cut":
            return self.reply(200, path.read_bytes()[:5000], length=path.stat().st_size)
        return self.send_file(path)

    def answer(self, path):
        commit, fault = getattr(self.server, "commit", COMMIT), self._fault(path)
        if fault == "limit":
            return self.reply(429, headers={"Retry-After": 1})
        if path.startswith("/store/"):
            return self._store(self.server.root / path.removeprefix("/store/"), fault)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        api = re.fullmatch(
            r"/api/(datasets|models)/([^/]+/[^/]+)(?:/([\w-]+)/(refs/convert/parquet|[^/]+)/?(.*))?",
            path,
        )
        file = re.fullmatch(
            r"/(datasets/)?([^/]+/[^/]+)/resolve/(?:refs/convert/parquet|[^/]+)/(.+)", path
        )
        if not (match := api or file):
            return self.reply(404)
        repo = (
            self.server.root
            / ("" if (match[1] or "").startswith("datasets") else "models")
            / match[2]
        )
        absent = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
        if not repo.is_dir():
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if file:
            if not (repo / file[3]).is_file():
                return self.reply(404, headers=absent)
            if file[1] and not file[3].endswith(".md"):
                return self.reply(302, headers={"Location": f"/store/{file[2]}/{quote(file[3])}"})
            return self.send_file(repo / file[3], {"X-Repo-Commit": COMMIT})

        def entry(path):
            data = path.read_bytes() if path.is_file() else b""
            found = {"type": "file" if path.is_file() else "directory", "size": len(data)}
            large = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
            found |= {"path": str(path.relative_to(repo)), "oid": hashlib.sha1(data).hexdigest()}
            return found | ({"lfs": large} if path.suffix == ".parquet" else {})

        headers = {"Content-Type": "application/json"}
        if api[3] == "tree":
            if not (repo / api[5]).is_dir():
                return self.reply(404, headers=absent)
            paths = sorted(
                (repo / api[5]).glob("**/*" if "recursive=true" in self.path.lower() else "*")
            )
            start = int(self.path.partition("cursor=")[2] or 0)
            found, later = list(map(entry, paths[start : start + PAGE])), f"cursor={start + PAGE}"
            if start + PAGE < len(paths):
                url = self.server.url + urlsplit(self.path).path
                headers["Link"] = f'<{url}?recursive=true&{later}>; rel="next"'
        elif api[3] == "paths-info":
            asked = (repo / unquote(name) for name in re.findall(r"paths=([^&]+)", body))
            found = [entry(path) for path in asked if path.exists()]
        else:
            names = [
                {"rfilename": entry(path)["path"]} for path in repo.rglob("*") if path.is_file()
            ]
            found = {"id": api[2], "sha": commit, "siblings": names}
        return self.reply(200, json.dumps(found).encode(), headers)


class Files(Handler):
    """Serves `server.root` to requests that carry `server.token`."""

    def answer(self, path):
        if self.server.token not in self.path:
            return self.reply(403)
        file = self.server.root / path.lstrip("/")
        return self.send_file(file) if file.is_file() else self.reply(404)


class Flaky(Handler):
    """Passes requests to `server.upstream`, and spoils the reads that `server.faults` lists."""

    def answer(self, _):
        upstream = http.client.HTTPConnection(self.server.upstream)
        upstream.request(self.command, self.path, headers=dict(self.headers))
        response = upstream.getresponse()
        body, headers = response.read(), dict(response.getheaders())
        length = headers.pop("Content-Length", None)
        headers = {name: value for name, value in headers.items() if name not in ("Server", "Date")}
        fault = (
            self.server.faults.pop(0) if "Range" in self.headers and self.server.faults else None
        )
        if fault == "unavailable":
            self.reply(503)
        elif fault != "hang up":
            self.reply(response.status, body[: len(body) // 2] if fault else body, headers, length)


@contextmanager
def serve(handler, **settings):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(
            settings, requests=[], fetched=[], url=f"http://127.0.0.1:{server.server_port}"
        )
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def reach_hub(server, monkeypatch):
    """Send this process's Hub requests, and those of its children, to a stand-in."""
    from huggingface_hub import constants

    pattern = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", pattern)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
