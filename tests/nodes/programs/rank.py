"""A rank that opens NCCL as frameworks do, passes the id by TCP, all-reduces, and prints the sum.

Usage: rank.py [--stay] [LIBRARY], with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set.
"""

import argparse
import ctypes
import os
import socket
import time

INT32, SUM = 2, 0


class Id(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def share_id(nccl, rank, size):
    master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    unique = Id()
    if rank == 0:
        assert nccl.ncclGetUniqueId(ctypes.byref(unique)) == 0
        with socket.create_server(master) as server:
            for _ in range(1, size):
                with server.accept()[0] as peer:
                    peer.sendall(unique)
        return unique
    while True:
        try:
            with socket.create_connection(master) as peer:
                peer.recv_into(unique, 0, socket.MSG_WAITALL)
                return unique
        except ConnectionRefusedError:
            time.sleep(0.1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--stay", action="store_true", help="go on until it is killed")
    parser.add_argument("library", nargs="?", default="libnccl.so.2")
    options = parser.parse_args()
    nccl = ctypes.CDLL(options.library)
    assert hasattr(nccl, "braidGetVersion"), f"{options.library} is not Braid"
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    comm = ctypes.c_void_p()
    assert nccl.ncclCommInitRank(ctypes.byref(comm), size, share_id(nccl, rank, size), rank) == 0
    value = ctypes.c_int32(rank + 1)
    buffer, count = ctypes.byref(value), ctypes.c_size_t(1)
    assert nccl.ncclAllReduce(buffer, buffer, count, INT32, SUM, comm, None) == 0
    print("sum", value.value, flush=True)
    while options.stay:
        time.sleep(60)
    assert nccl.ncclCommDestroy(comm) == 0


main()
