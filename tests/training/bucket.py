"""A stand-in for a Cloud Storage bucket on loopback: the JSON API's calls on objects, no more."""

import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

NAME = "stand-in"
OBJECTS = f"/storage/v1/b/{NAME}/o"


class Bucket(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.mutex, self.generations = threading.Lock(), count(1)
        self.empty()

    def empty(self):
        self.objects = {}  # name: (generation, content)
        self.other_requests = []
        self.allows = lambda method, name: True

    def environment(self):
        """With these, no client looks for credentials or a metadata server."""
        return {
            "STORAGE_EMULATOR_HOST": f"http://{self.address}",  # gcsfs
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "true",
            "FSSPEC_GCS": '{"token": "anon"}',
            "CLOUD_STORAGE_EMULATOR_ENDPOINT": f"http://{self.address}",  # ArrayRecord
            "GCE_METADATA_HOST": self.address,
            "TENSORSTORE_GCS_HTTP_URL": f"http://{self.address}",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "stand-in",
            "GCE_METADATA_ROOT": self.address,
            "no_proxy": "127.0.0.1",
            "EPATH_USE_TF": "0",
        }

    def put(self, name, content):
        self.objects[name] = next(self.generations), content

    def upload(self, folder, prefix):
        """Copy a folder as `gcloud storage cp` would, had Orbax written no commit markers."""
        for file in Path(folder).rglob("*"):
            if file.is_file() and file.name != "commit_success.txt":
                self.put(f"{prefix}/{file.relative_to(folder).as_posix()}", file.read_bytes())
        return f"gs://{NAME}/{prefix}"

    def contents(self, prefix=""):
        found = dict(self.objects).items()
        return {n.removeprefix(prefix): data for n, (_, data) in found if n.startswith(prefix)}

    def answer(self, method, path, query, body):
        """The status, the body and the object's generation."""
        path = path.removeprefix("/upload").removeprefix("/download")
        if not path.startswith(OBJECTS):
            self.other_requests.append(path)
            return 403, b"", 0
        if query.get("uploadType") == "resumable":  # the content follows in one piece
            return 200 if self.allows(method, query["name"]) else 403, b"", 0
        name = query.get("name") or unquote(path.removeprefix(OBJECTS)[1:])
        if not self.allows(method, name):
            return 403, b"", 0
        if not name:
            return 200, json.dumps(self.listing(query)).encode(), 0
        generation, content = self.objects.get(name, (0, b""))
        if method != "POST" and not generation:
            return 404, b"", 0
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return 412, b"", 0
        if method == "POST":
            self.put(name, body)
            return 200, json.dumps(self.metadata(name)).encode(), 0
        if method == "DELETE":
            del self.objects[name]
            return 204, b"", 0
        if query.get("alt") != "media":
            return 200, json.dumps(self.metadata(name)).encode(), generation
        return 200, content, generation

    def listing(self, query):
        low, high = query.get("startOffset", ""), query.get("endOffset", "\U0010ffff")
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name in sorted(self.objects):
            if name.startswith(prefix) and low <= name < high:
                first, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and query.get("delimiter"):
                    folders.add(f"{prefix}{first}/")
                else:
                    items.append(self.metadata(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def metadata(self, name):
        generation, content = self.objects[name]
        times = dict.fromkeys(("timeCreated", "updated"), "2026-01-01T00:00:00.000Z")
        return {"name": name, "generation": str(generation), "size": str(len(content)), **times}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_call(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        query = dict(parse_qsl(url.query))
        if resumable := query.get("uploadType") == "resumable":
            query["name"] = json.loads(body)["name"]
        with self.server.mutex:
            status, content, generation = self.server.answer(self.command, url.path, query, body)
        if status >= 400:
            content = json.dumps({"error": {"code": status}}).encode()
        part = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if status == 200 and part:
            size, start = len(content), int(part[1])
            status, content = 206, content[start : int(part[2] or size) + 1]
        self.send_response(status)
        if resumable:
            target = f"{url.path}?{urlencode({'name': query['name']})}"
            self.send_header("Location", f"http://{self.server.address}{target}")
        if status == 206:
            self.send_header("Content-Range", f"bytes {start}-{start + len(content) - 1}/{size}")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("x-goog-generation", str(generation))
        self.end_headers()
        with suppress(ConnectionError):  # ArrayRecord hangs up once it has what it needs
            self.wfile.write(content)

    do_GET = do_POST = do_DELETE = handle_call

    def log_message(self, *_):
        pass
