"""A mock of the Hugging Face hub on loopback, which records the files that are requested."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from urllib.parse import urlsplit

from support.mock import Handler

REPO = "acme/tiny"
OLD, NEW = "a" * 40, "b" * 40


class HubHandler(Handler):
    """The two routes that are used: a model's listing, and its files."""

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        repo, _, rest = path.removeprefix("/api/models").partition("/resolve/" if "/resolve/" in path else "/revision/")
        revision, _, name = (rest or "main").partition("/")
        commit = hub.refs.get(revision, revision)
        folder = hub.root / commit
        if fault := hub.fault(name):
            self.hang_up() if fault == "hang up" else self.send(*fault)
        elif repo != f"/{REPO}":
            self.send(401, {"X-Error-Code": "RepoNotFound"})
        elif not folder.is_dir():
            self.send(404, {"X-Error-Code": "RevisionNotFound"})
        elif not name:
            files = [{"rfilename": str(each.relative_to(folder))} for each in folder.rglob("*") if each.is_file()]
            self.send(200, {}, json.dumps({"id": REPO, "sha": commit, "siblings": files}).encode())
        else:
            self.send_file(name, (folder / name).read_bytes(), commit)

    do_HEAD = do_GET

    def send_file(self, name, content, commit):
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        if span := self.headers["Range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            self.server.peeked.add(name)
            self.send(206, headers, content[first : last + 1])
        else:
            self.server.downloaded.update([name] if self.command == "GET" else [])
            self.send(200, headers, content)

    def send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body), "Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


class Hub(ThreadingHTTPServer):
    """Each commit is a folder under `root`."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.refs = {"main": OLD}
        self.peeked, self.downloaded = set(), set()
        self.fault = lambda _: None  # of a file's name, or "" for the listing: a status and headers, or "hang up"

    def stop(self):
        self.shutdown()
        self.server_close()


@contextmanager
def running_hub(root):
    with Hub(root) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
