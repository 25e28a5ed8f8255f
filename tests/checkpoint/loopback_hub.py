"""As much of the Hub as a download needs, on the loopback address, for the real client."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPO = "org/model"
COMMIT = "c0ffee" + "0" * 34
_ERRORS = {"org/gated": (403, "GatedRepo"), REPO: (404, "RevisionNotFound")}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, folder = self.path.partition("?")[0], self.server.folder
        api = f"/api/models/{REPO}"
        if path in (api, f"{api}/revision/main"):
            self._reply(200, json.dumps({"id": REPO, "sha": COMMIT}).encode())
        elif path == f"{api}/tree/{COMMIT}":
            tree = [
                {"type": "file", "oid": "0", "path": file.name, "size": file.stat().st_size}
                for file in folder.iterdir()
            ]
            self._reply(200, json.dumps(tree).encode())
        elif path.startswith(f"/{REPO}/resolve/{COMMIT}/"):
            self._send_file(folder / path.rpartition("/")[2])
        else:
            status, code = _ERRORS.get("/".join(path.split("/")[3:5]), (401, "RepoNotFound"))
            self._reply(status, b"{}", {"X-Error-Code": code})

    do_HEAD = do_GET

    def _send_file(self, file):
        data, status = file.read_bytes(), 200
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
        if (span := self.headers["Range"]) and self.server.honours_ranges:
            data, status = data[: int(span.removeprefix("bytes=0-")) + 1], 206
        elif self.command == "GET":
            self.server.downloads.append(file.name)
        self._reply(status, data, headers)

    def _reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.downloads, server.honours_ranges = folder, [], True
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
