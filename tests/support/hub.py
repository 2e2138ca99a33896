"""A hub of models on loopback, with Hugging Face's paths. As a script, it serves TINY at a port."""

import contextlib
import hashlib
import json
import random
import re
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

PAGE = 3
TINY_CONFIG = {
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "vocab_size": 256,
    "max_position_embeddings": 512,
}
SHARDS = {
    f"model-0000{number}-of-00002.safetensors": random.Random(number).randbytes(300_000)
    for number in (1, 2)
}
# A number stands for a file of that size which is listed, and must never be asked for.
TINY = SHARDS | {
    "config.json": json.dumps(TINY_CONFIG).encode(),
    "model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode(),
    "tokenizer_config.json": b'{"chat_template": "{{ messages }}"}',
    "notes [1]/a b#?.txt": b'{"chat_template": "{{ messages }}"}',
    "empty": b"",
    "pytorch_model.bin": 10**9,
    "original/consolidated.00.pth": 10**9,
}


def answer_of(nodes):
    """What engine.py says, with TINY's weights on that many nodes."""
    return str(nodes * zlib.crc32(b"".join(SHARDS.values())))


def entry_of(path, content):
    size = content if isinstance(content, int) else len(content)
    named = path.encode() if isinstance(content, int) else content
    entry = {"type": "file", "path": path, "size": size, "oid": hashlib.sha1(named).hexdigest()}
    return entry | ({"lfs": {"oid": hashlib.sha256(named).hexdigest()}} if size > 10**5 else {})


def commit_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, models, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.models, self.url = models, f"http://127.0.0.1:{self.server_address[1]}"
        self.token = None  # That every request must have.
        self.spoil = lambda path, content: content  # What is sent in place of a file's bytes.
        self.fetched = []  # Each file's path, and the offset.
        self.thread = threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True)
        self.thread.start()

    def server_bind(self):
        """HTTPServer's own would ask a name server."""
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()

    def close(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, body=b"", size=None, **headers):
        self.send_response(status)
        for name, text in (headers | {"Content_Length": size or len(body)}).items():
            self.send_header(name.replace("_", "-"), str(text))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)

    def send_tree(self, files, query):
        start = int(parse_qs(query).get("cursor", [0])[0])
        entries = [{"type": "directory", "path": "original", "oid": "0" * 40}]
        entries += [entry_of(*file) for file in files.items()]
        # As with a mirror, the link names another host than the one that was asked.
        link = f'<http://127.0.0.1:1/tree?recursive=true&cursor={start + PAGE}>; rel="next"'
        more = {"Link": link} if start + PAGE < len(entries) else {}
        self.reply(200, json.dumps(entries[start : start + PAGE]).encode(), **more)

    def send_file(self, path, content):
        offset = int(re.sub(r"\D", "", self.headers.get("Range", "0")))
        self.server.fetched.append((path, offset))
        size = len(content)
        part = {"Content_Range": f"bytes {offset}-{size - 1}/{size}"} if offset else {}
        body = self.server.spoil(path, content[offset:])
        self.reply(206 if offset else 200, body, size - offset, **part)

    def do_GET(self):
        url, token = urlsplit(self.path), self.server.token
        form = r"(?:/api/models|/cdn)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)"
        name, kind, revision, path = re.fullmatch(form, url.path).groups()
        files = self.server.models.get(name)
        if not files or (token and self.headers["Authorization"] != f"Bearer {token}"):
            self.reply(401)
        elif revision not in ("main", commit_of(files)):
            self.reply(404)
        elif kind == "revision":
            self.reply(200, json.dumps({"sha": commit_of(files)}).encode())
        elif kind == "tree":
            self.send_tree(files, url.query)
        elif not url.path.startswith("/cdn"):
            self.reply(302, Location=f"/cdn{url.path}")
        else:
            self.send_file(unquote(path), files[unquote(path)])

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    hub = Hub({"test/Tiny": TINY}, int(sys.argv[1]))
    print("serving", flush=True)
    hub.thread.join()
