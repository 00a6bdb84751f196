"""A small model hub on loopback, with the routes that the hub's client uses to download."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "owner/tiny"
_ROUTE = re.compile(rf"/(?:api/models/)?{NAME}/(revision|tree|resolve)/([^/]+)/?(.*)")


class Hub(ThreadingHTTPServer):
    """It has the model `NAME`. `trouble(route, file)` may return a status, with an error code, or "stall"."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main, self.sent = {}, None, []
        self.trouble = lambda route, file: None
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def push(self, files):
        self.main = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if not (found := _ROUTE.fullmatch(unquote(urlsplit(self.path).path))):
            return self._refuse(401, "RepoNotFound")
        route, revision, name = found.groups()
        lists_files = route == "revision" and revision in hub.commits  # as older clients do it
        if (trouble := hub.trouble("tree" if lists_files else route, name)) == "stall":
            hub.closing.wait()
            trouble = (403, "")
        if trouble:
            return self._refuse(*trouble)
        commit = hub.main if revision == "main" else revision
        if (files := hub.commits.get(commit)) is None:
            return self._refuse(404, "RevisionNotFound")
        if route == "revision":
            info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            return self._answer(200, json.dumps(info).encode())
        tags = {each: hashlib.sha1(data).hexdigest() for each, data in files.items()}
        if route == "tree":
            tree = [{"type": "file", "path": each, "size": len(files[each]), "oid": tags[each]} for each in files]
            return self._answer(200, json.dumps(tree).encode())
        if name not in files:
            return self._refuse(404, "EntryNotFound")
        if self.command == "GET":
            hub.sent.append(name)
        return self._answer(200, files[name], {"ETag": f'"{tags[name]}"', "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def _refuse(self, status, code):
        self._answer(status, b"{}", {"X-Error-Code": code})

    def _answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
