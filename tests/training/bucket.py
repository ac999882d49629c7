"""A stand-in for a Cloud Storage bucket on loopback: the JSON API's calls on objects, no more."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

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
        """TensorStore takes the token before it would look for credentials or a metadata server."""
        return {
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
        if not path.removeprefix("/upload").startswith(OBJECTS):
            self.other_requests.append(path)
            return 403, b"", 0
        name = query.get("name") or unquote(path.removeprefix(OBJECTS)[1:])
        if not self.allows(method, name):
            return 403, b"", 0
        if not name:
            low, high = query.get("startOffset", ""), query.get("endOffset", "\U0010ffff")
            items = [self.metadata(name) for name in sorted(self.objects) if low <= name < high]
            return 200, json.dumps({"items": items}).encode(), 0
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
        return 200, content, generation

    def metadata(self, name):
        generation, content = self.objects[name]
        return {"name": name, "generation": str(generation), "size": str(len(content))}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_call(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        with self.server.mutex:
            call = self.command, url.path, dict(parse_qsl(url.query)), body
            status, content, generation = self.server.answer(*call)
        if status >= 400:
            content = json.dumps({"error": {"code": status}}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("x-goog-generation", str(generation))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = handle_call

    def log_message(self, *_):
        pass
