"""A server as vLLM is one: rank 0 answers HTTP, and each POST is an all-reduce on every rank.

Usage: engine.py PORT. Each rank is a parent that exits 0 whatever becomes of its worker, and leaves
a daemon behind. Workers get their orders by plain TCP, from MASTER_ADDR. A POST gives the sum.
With `hang-RANK` in the working folder, that rank takes the file and never makes its next call.
With `close` there, the head takes it and stops listening, and the ranks go on making calls.
"""

import contextlib
import ctypes
import http.server
import os
import socket
import sys
import time

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
MASTER = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
INT32, SUM = 2, 0


class Id(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


nccl, unique, comm = ctypes.CDLL("libnccl.so.2"), Id(), ctypes.c_void_p()


def all_reduce():
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"hang-{RANK}")
        time.sleep(7002)
    own, total = ctypes.c_int32(RANK + 1), ctypes.c_int32()
    one = ctypes.c_size_t(1)
    if nccl.ncclAllReduce(ctypes.byref(own), ctypes.byref(total), one, INT32, SUM, comm, None):
        time.sleep(7002)
    return total.value


def lead():
    listener = socket.create_server(MASTER)
    nccl.ncclGetUniqueId(ctypes.byref(unique))
    workers = [listener.accept()[0] for _ in range(SIZE - 1)]
    for worker in workers:
        worker.sendall(unique)
    assert nccl.ncclCommInitRank(ctypes.byref(comm), SIZE, unique, RANK) == 0

    def step():
        for worker in workers:
            worker.sendall(b"g")
        return all_reduce()

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self, text):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.answer("")

        def do_POST(self):
            self.answer(str(step()))

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        def server_bind(self):
            """Without the look-up of its own name, which waits for a DNS that may be out."""
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind(self.server_address)

        def service_actions(self):
            with contextlib.suppress(FileNotFoundError):
                os.unlink("close")
                self.socket.close()
                while step():
                    time.sleep(0.1)

    Server(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()


def follow():
    while (leader := socket.socket()).connect_ex(MASTER):
        leader.close()
        time.sleep(0.05)
    leader.recv_into(unique, ctypes.sizeof(unique), socket.MSG_WAITALL)
    assert nccl.ncclCommInitRank(ctypes.byref(comm), SIZE, unique, RANK) == 0
    while leader.recv(1):
        all_reduce()
    time.sleep(7002)


if os.fork() == 0:
    os.setsid()
    os.execvp("sleep", ["sleep", "7002"])
worker = os.fork()
if worker == 0:
    ctypes.CDLL(None).prctl(15, f"worker-{RANK}".encode())  # PR_SET_NAME
    print("rank", RANK, "has the key", os.environ.get("API_KEY"))
    follow() if RANK else lead()
os.waitpid(worker, 0)
