"""One of four ranks: the error of narrow sums.

PyTorch supplies the tensors. Both libraries are called directly, in one process.
Rank 0 prints a line of JSON for each figure.
"""

import argparse
import ctypes
import json
import os
import time
from pathlib import Path
from typing import Any

import torch

RANKS = 4
RANK = int(os.environ.get("RANK", "0"))
TYPES = {
    "bf16": (torch.bfloat16, 9),
    "fp16": (torch.float16, 6),
    "fp8 e4m3": (torch.float8_e4m3fn, 10),
    "fp8 e5m2": (torch.float8_e5m2, 11),
}
NCCL_TYPES = dict(TYPES.values())


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def await_file(path: Path) -> None:
    while not path.exists():
        time.sleep(0.001)


class Communicator:
    def __init__(self, path: str, ranks: int, id_file: Path) -> None:
        self.library = ctypes.CDLL(path)
        self.library.ncclGetLastError.restype = ctypes.c_char_p
        self.comm = ctypes.c_void_p()
        unique = UniqueId()
        if RANK == 0:
            self.call("ncclGetUniqueId", ctypes.byref(unique))
            draft = id_file.with_suffix(".new")
            draft.write_bytes(bytes(unique))
            draft.rename(id_file)
        await_file(id_file)
        unique = UniqueId.from_buffer_copy(id_file.read_bytes())
        self.call("ncclCommInitRank", ctypes.byref(self.comm), ranks, unique, RANK)

    def call(self, name: str, *arguments: Any) -> None:
        if getattr(self.library, name)(*arguments):
            raise RuntimeError(f"{name}: {self.library.ncclGetLastError(None).decode()}")

    def sum(self, source: torch.Tensor, target: torch.Tensor) -> None:
        stream = torch.cuda.current_stream().cuda_stream if source.is_cuda else 0
        buffers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (source, target))
        count, kind = ctypes.c_size_t(source.numel()), NCCL_TYPES[source.dtype]
        self.call("ncclAllReduce", *buffers, count, kind, 0, self.comm, ctypes.c_void_p(stream))

    def close(self) -> None:
        self.call("ncclCommDestroy", self.comm)


def report(**figures: Any) -> None:
    if RANK == 0:
        print(json.dumps(figures), flush=True)


def settle(device: str) -> None:
    """Loading a new kernel can wait for one that is running, and that one for another rank."""
    if device == "cuda":
        torch.cuda.synchronize()


def error_of(found: torch.Tensor, exact: torch.Tensor) -> float:
    error = (found.float().double() - exact).norm() / exact.norm()
    if not error.isfinite():
        raise RuntimeError("a sum is not finite")
    return float(f"{error:.3g}")


def measure_errors(comms: dict[str, Communicator], device: str) -> None:
    for name, (dtype, _) in TYPES.items():
        for size in (16 << 10, 4 << 20):
            generator = torch.Generator(device).manual_seed(size)
            shape = (RANKS, size // dtype.itemsize)
            inputs = torch.randn(shape, generator=generator, device=device).to(dtype)
            exact = inputs.float().double().sum(0)
            errors = {"rounded once": error_of(exact.float().to(dtype), exact)}
            for library, comm in comms.items():
                output = torch.zeros(size, dtype=torch.uint8, device=device).view(dtype)
                settle(device)
                comm.sum(inputs[RANK], output)
                settle(device)
                errors[library] = error_of(output, exact)
            report(sum=name, size=size, errors=errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="an empty one, through which the ranks meet")
    parser.add_argument("braid")
    parser.add_argument("nccl")
    parser.add_argument("--cpu", action="store_true", help="in host memory")
    arguments = parser.parse_args()
    device = "cpu" if arguments.cpu else "cuda"
    paths = {"Braid": arguments.braid, "NCCL": arguments.nccl}
    torch.zeros(1, device=device)  # The libraries need a current context.
    comms = {
        name: Communicator(path, RANKS, arguments.folder / name) for name, path in paths.items()
    }
    if device == "cuda" and hasattr(comms["NCCL"].library, "braidGetVersion"):
        raise RuntimeError(f"{arguments.nccl} is Braid, not NCCL")
    measure_errors(comms, device)
    for comm in comms.values():
        comm.close()


if __name__ == "__main__":
    main()
