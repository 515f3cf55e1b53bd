"""A Hugging Face hub on loopback, which can also misbehave."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

from pipeline.files import folder_files


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.requests, self.tokens = {}, [], set()
        self.cut, self.corrupt = set(), set()  # names of files to send half of, or with a flipped byte
        self.outages = []  # statuses with which to answer the next requests
        self.git_hash = hashlib.sha1
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def publish(self, repo, folder, branch="main"):
        """Make the folder the head of the branch, and return the commit."""
        files = {name: path.read_bytes() for name, path in folder_files(folder).items()}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.repos.setdefault(repo, {}).update({branch: (commit, files), commit: (commit, files)})
        return commit

    def environment(self, home):
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        self.server.requests.append((self.command, path))
        self.server.tokens.add(self.headers.get("Authorization"))
        info = re.fullmatch(r"/api/(?:model|dataset)s/(.+)/revision/(.+)()", path)
        match = info or re.fullmatch(r"/(?:datasets/)?(.+)/resolve/([^/]+)/(.+)", path)
        repo, revision, name = match.groups() if match else ("", "", "")
        if self.server.outages and (status := self.server.outages.pop(0)):
            return self.send(status, b"{}", {"Retry-After": "0"})
        if repo.startswith("status/"):
            status, _, code = repo.removeprefix("status/").partition("-")
            return self.send(int(status), b"{}", {"X-Error-Code": code} if code else {"Retry-After": "0"})
        if revision not in self.server.repos.get(repo, {}):
            return self.send(
                404, b"{}", {"X-Error-Code": "RevisionNotFound" if repo in self.server.repos else "RepoNotFound"}
            )
        commit, files = self.server.repos[repo][revision]
        if info:
            listing = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.send(200, json.dumps(listing | {"cardData": {"license": "mit"}}).encode(), {})
        data = files[name]
        large = name.endswith((".safetensors", ".bin", ".parquet"))
        etag = hashlib.sha256(data) if large else self.server.git_hash(b"blob %d\0" % len(data) + data)
        if name in self.server.corrupt:
            data = data[:-1] + bytes([data[-1] ^ 1])
        self.send(200, data, {"ETag": f'"{etag.hexdigest()}"', "X-Repo-Commit": commit}, name in self.server.cut)

    do_HEAD = do_GET

    def send(self, status, data, headers, cut=False):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(data))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[: len(data) // 2] if cut else data)
