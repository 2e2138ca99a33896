"""A rank that finds its NCCL by name, as frameworks do, and all-reduces.

Usage: rank.py CALLS. With 0 it goes on for ever. It dawdles between calls while the working folder
has a file `slow-RANK`, and makes none while it has `late-RANK`.
"""

import ctypes
import itertools
import os
import sys
import time


class Id(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def check(outcome):
    if outcome:
        sys.exit(3)


nccl = ctypes.CDLL("libnccl.so.2")
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
unique, comm = Id(), ctypes.c_void_p()
if rank == 0:
    check(nccl.ncclGetUniqueId(ctypes.byref(unique)))
    with open("id.new", "wb") as file:
        file.write(unique)
    os.rename("id.new", "id")
while not os.path.exists("id"):
    time.sleep(0.01)
with open("id", "rb") as file:
    file.readinto(unique)
check(nccl.ncclCommInitRank(ctypes.byref(comm), size, unique, rank))
if rank == 0:
    os.unlink("id")

INT32, SUM, COUNT = 2, 0, 1024
own, total = (ctypes.c_int32 * COUNT)(rank + 1), (ctypes.c_int32 * COUNT)()
calls = int(sys.argv[1])
for call in range(calls) if calls else itertools.count():
    while os.path.exists(f"late-{rank}"):
        time.sleep(0.01)
    time.sleep(0.2 if os.path.exists(f"slow-{rank}") else 0 if calls else 0.005)
    check(nccl.ncclAllReduce(own, total, ctypes.c_size_t(COUNT), INT32, SUM, comm, None))
    if call == 0:
        print("sum", total[0])
check(nccl.ncclCommDestroy(comm))
