"""Stand-ins on the loopback interface for remote services: the Hub, a vLLM server and a hosted model."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlparse

COMMIT = "a" * 40


class Refusal(NamedTuple):
    status: int
    message: str


def chat_reply(text):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return {"choices": [choice], "usage": {"completion_tokens": 2}}


@contextmanager
def serving(answer, seen=None):
    """`answer(path, body)` returns JSON data, bytes, a `Refusal`, or None for a missing file. `seen` gains headers."""

    class Handler(BaseHTTPRequestHandler):
        def reply(self):
            if seen is not None:
                seen.append({name.lower(): value for name, value in self.headers.items()})
            found = answer(
                unquote(urlparse(self.path).path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            )
            status = 404 if found is None else 200
            if isinstance(found, Refusal):
                status, found = found.status, {"error": {"message": found.message}}
            data = found if isinstance(found, bytes) else json.dumps(found).encode()
            self.send_response(status)
            headers = {"Content-Length": len(data), "ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": COMMIT}
            if not isinstance(found, bytes):
                headers["Content-Type"] = "application/json"
            for name, value in (headers | ({"X-Error-Code": "EntryNotFound"} if found is None else {})).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(data)

        do_GET = do_HEAD = do_POST = reply

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Hub:
    def __init__(self):
        self.repositories, self.paths, self.url = {}, [], None

    def __call__(self, path, body):
        self.paths.append(path)
        parts = path.strip("/").split("/")
        if path == "/api/repos/create":
            asked = json.loads(body)
            return {"url": f"{self.url}/{'datasets/' * (asked.get('type') == 'dataset')}user/{asked['name']}"}
        if parts[0] != "api":
            return self.repositories.get("/".join(parts[:2]), {}).get("/".join(parts[4:]))
        if parts[1] not in ("models", "datasets"):
            return {}
        name, action = "/".join(parts[2:4]), "".join(parts[4:5])
        files = self.repositories.setdefault(name, {})
        if action == "preupload":
            return {
                "files": [
                    {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False}
                    for f in json.loads(body)["files"]
                ]
            }
        if action == "commit":
            sent = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            files.update({file["path"]: base64.b64decode(file["content"]) for file in sent})
            return {"commitUrl": f"{self.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT}
        if action == "tree":
            listed = [file for file in files if file.startswith("/".join(parts[6:]))]
            return [{"type": "file", "path": file, "size": len(files[file]), "oid": COMMIT} for file in listed]
        return {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
