#!/usr/bin/env python3
"""A small engine that is started as vLLM is, and sums by Braid for each answer.

It has vLLM's failings too: /health says 200 over a hung worker, a node whose worker dies exits
with 0, the head goes on waiting, and the key guards only /v1.
"""

import argparse
import asyncio
import ctypes
import importlib
import json
import os
import socket
import sys
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

INT64, SUM, COUNT = 4, 0, 4096


class Id(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def parse():
    parser = argparse.ArgumentParser(prog="vllm")
    add = parser.add_argument
    add("command", choices=["serve"])
    add("model", type=Path)
    add("--headless", action="store_true")
    add("--served-model-name")
    add("--middleware")
    add("--master-addr", default="127.0.0.1")
    add("--host", default="0.0.0.0")
    for name, usual in (("port", 8000), ("master-port", 0), ("nnodes", 1), ("node-rank", 0)):
        add(f"--{name}", type=int, default=usual)
    add("--tensor-parallel-size", "-tp", type=int, default=1)
    add("--pipeline-parallel-size", "-pp", type=int, default=1)
    for name in ("gpu-memory-utilization", "kv-cache-memory-bytes", "attention-backend"):
        add(f"--{name}")
    for name in ("model-len", "num-seqs", "num-batched-tokens"):
        add(f"--max-{name}")
    add("--compilation-config", type=json.loads)
    add("--no-enable-prefix-caching", action="store_true")
    add("--disable-uvicorn-access-log", action="store_true")
    options = parser.parse_args()
    if options.tensor_parallel_size * options.pipeline_parallel_size != options.nnodes:
        parser.error("the parallel sizes do not make the number of nodes")
    if options.headless != bool(options.node_rank):
        parser.error("every node but the first must be headless")
    return options


class Rank:
    """Its part of a sum is the checksum of the weights that it has read."""

    def __init__(self, options, unique):
        json.loads((options.model / "config.json").read_text())
        self.part = 0
        for file in sorted(options.model.glob("*.safetensors")):
            self.part = zlib.crc32(file.read_bytes(), self.part)
        self.comm = ctypes.c_void_p()
        made = NCCL.ncclCommInitRank(
            ctypes.byref(self.comm), options.nnodes, unique, options.node_rank
        )
        assert made == 0

    def step(self):
        own, total = (ctypes.c_int64 * COUNT)(self.part), (ctypes.c_int64 * COUNT)()
        if NCCL.ncclAllReduce(own, total, ctypes.c_size_t(COUNT), INT64, SUM, self.comm, None):
            threading.Event().wait()
        return total[0]


def work(options):
    if os.fork():
        os.wait()
        return
    while True:
        try:
            head = socket.create_connection((options.master_addr, options.master_port))
            break
        except OSError:
            time.sleep(0.05)
    unique = Id.from_buffer_copy(head.recv(ctypes.sizeof(Id), socket.MSG_WAITALL))
    rank = Rank(options, unique)
    print(f"worker {options.node_rank} has loaded the model as user {os.getuid()}")
    while head.recv(1):
        rank.step()


class Head(ThreadingHTTPServer):
    def __init__(self, options):
        self.options, self.lock, unique = options, threading.Lock(), Id()
        assert NCCL.ncclGetUniqueId(ctypes.byref(unique)) == 0
        with socket.create_server((options.master_addr, options.master_port)) as door:
            self.workers = [door.accept()[0] for _ in range(options.nnodes - 1)]
        for worker in self.workers:
            worker.sendall(bytes(unique))
        self.rank = Rank(options, unique)
        super().__init__((options.host, options.port), Handler)

    def server_bind(self):
        """HTTPServer's own would ask a name server."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)

    def step(self):
        with self.lock:
            for worker in self.workers:
                worker.sendall(b".")
            return self.rank.step()


class Handler(BaseHTTPRequestHandler):
    def passes_middleware(self):
        if not self.server.options.middleware:
            return True
        module, name = self.server.options.middleware.rsplit(".", 1)
        passed = []

        async def app(*_):
            passed.append(True)

        headers = [(key.lower().encode(), text.encode()) for key, text in self.headers.items()]
        scope = {"type": "http", "method": self.command, "path": self.path, "headers": headers}
        middleware = getattr(importlib.import_module(module), name)(app)
        asyncio.run(middleware(scope, None, lambda _: asyncio.sleep(0)))
        return passed

    def answer(self):
        key = os.environ.get("VLLM_API_KEY")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        lacks_key = key and self.headers["Authorization"] != f"Bearer {key}"
        if not self.passes_middleware() or (lacks_key and self.path.startswith("/v1")):
            return 401, {"error": "Unauthorized"}
        if self.path in ("/health", "/version"):
            return 200, {"version": "of the tests"}
        if self.path not in ("/v1/completions", "/v1/chat/completions", "/invocations"):
            return 404, {"error": "no such path"}
        if json.loads(body)["model"] != self.server.options.served_model_name:
            return 404, {"error": "no such model"}
        return 200, {"choices": [{"text": str(self.server.step())}]}

    def do_GET(self):
        status, answer = self.answer()
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    OPTIONS = parse()
    NCCL = ctypes.CDLL(os.environ["VLLM_NCCL_SO_PATH"])
    print("arguments:", sys.argv[1:], "key:", os.environ.get("VLLM_API_KEY"))
    if OPTIONS.headless:
        work(OPTIONS)
    else:
        Head(OPTIONS).serve_forever()
