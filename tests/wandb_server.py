"""A minimal W&B server on loopback, for uploading a run with artifacts."""

import gzip
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        self.server.uploads[self.path.lstrip("/")] = self.read_body()
        self.send_json({})

    def do_POST(self):
        body = self.read_body()
        self.server.requests.append(body)
        if self.path != "/graphql":
            return self.send_json({})
        request = json.loads(body)
        operation = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
        self.server.operations.append(operation)
        self.send_json({"data": self.resolve_operation(operation, request.get("variables") or {})})

    def resolve_operation(self, operation, variables):
        def describe_upload(name):
            return {"name": name, "uploadUrl": f"{self.server.url}/{name}", "uploadHeaders": []}

        artifact = {"id": "a", "digest": "", "state": "PENDING", "artifactSequence": {}}
        manifest = {"artifactManifest": {"id": "m", "file": describe_upload("wandb_manifest.json")}}
        project = {"name": "cfimg", "entity": {"name": "someone"}}
        files = [
            describe_upload(file["name"])
            for file in variables.get("input", {}).get("artifactFiles", [])
        ]
        return {
            "UpsertBucket": {
                "upsertBucket": {"bucket": {"id": "r", "name": "r", "project": project}}
            },
            "CreateRunFiles": {
                "createRunFiles": {
                    "files": [describe_upload(name) for name in variables.get("files", [])]
                }
            },
            "CreateArtifact": {"createArtifact": {"artifact": artifact}},
            "CreateArtifactManifest": {"createArtifactManifest": manifest},
            "UpdateArtifactManifest": {"updateArtifactManifest": manifest},
            "CreateArtifactFiles": {
                "createArtifactFiles": {
                    "files": {"edges": [{"node": f | {"artifact": {"id": "a"}}} for f in files]}
                }
            },
            "CommitArtifact": {"commitArtifact": {"artifact": artifact}},
            "ClientIDMapping": {"clientIDMapping": {"serverID": "YQ=="}},
        }.get(operation, {"viewer": {"id": "u", "entity": "someone", "username": "someone"}})

    def read_body(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(content) if self.headers["Content-Encoding"] == "gzip" else content

    def send_json(self, value):
        content = json.dumps(value).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256  # the client uploads all its files at once


@contextmanager
def run_server():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.uploads, server.requests, server.operations = {}, [], []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
