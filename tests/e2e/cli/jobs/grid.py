"""One of four ranks that make the groups of 2 x 2, each from its own id, as vLLM does.

Usage: grid.py BYTES. In each of its two groups, it gathers that many bytes from its partner.
"""

import ctypes
import os
import sys
import time
from pathlib import Path


class Id(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


UINT8 = 1
nccl = ctypes.CDLL("libnccl.so.2")
rank, size = int(os.environ["RANK"]), int(sys.argv[1])
for partner in (rank ^ 1, rank ^ 2):
    group = sorted((rank, partner))
    path, unique, comm = Path(f"id-{group}"), Id(), ctypes.c_void_p()
    if rank < partner:
        assert nccl.ncclGetUniqueId(ctypes.byref(unique)) == 0
        path.with_suffix(".new").write_bytes(unique)
        path.with_suffix(".new").rename(path)
    while not path.exists():
        time.sleep(0.01)
    unique = Id.from_buffer_copy(path.read_bytes())
    assert nccl.ncclCommInitRank(ctypes.byref(comm), 2, unique, group.index(rank)) == 0
    own, both = bytes([rank]) * size, ctypes.create_string_buffer(2 * size)
    assert nccl.ncclAllGather(own, both, ctypes.c_size_t(size), UINT8, comm, None) == 0
    assert both.raw == b"".join(bytes([member]) * size for member in group)
    assert nccl.ncclCommDestroy(comm) == 0

# As a server's workers do, it stays while the others may need it to relay.
Path(f"done-{rank}").touch()
while len(list(Path().glob("done-*"))) < 4:
    time.sleep(0.01)
