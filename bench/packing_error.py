#!/usr/bin/env python3
"""What BRAID_PACK=8bit costs a model: the error of its sums, and its perplexity.

The model's attention and MLP outputs are cut as tensor parallelism cuts them. Each rank is a
process that gives its part, in bf16, to Braid's all-reduce in host memory over loopback TCP. The
rest of the model would be the same on every rank, so it runs once. It needs PyTorch and
transformers. See docs/performance.md.
"""

import argparse
import ctypes
import json
import math
import mmap
import multiprocessing
import os
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from packing import MODEL

MODES = ("off", "8bit")
WINDOW = 1024  # tokens
BFLOAT16, SUM = 9, 0


class UniqueId(ctypes.Structure):
    _fields_ = (("words", ctypes.c_uint64 * 16),)


def check(library: ctypes.CDLL, code: int) -> None:
    if code:
        library.ncclGetLastError.restype = ctypes.c_char_p
        raise OSError(library.ncclGetLastError(None).decode())


def serve(build: Path, rank: int, size: int, buffer: mmap.mmap, pipe: Connection) -> None:
    """Makes a communicator for each mode, and then sums the buffer in place whenever told to."""
    os.environ |= {"BRAID_DEVICE": "cpu", "NCCL_HOSTID": str(rank), "NCCL_SOCKET_IFNAME": "lo"}
    library = ctypes.CDLL(str(build / "libnccl.so.2"))
    comms = {mode: ctypes.c_void_p() for mode in MODES}
    for mode, comm in comms.items():
        os.environ["BRAID_PACK"] = mode
        unique = UniqueId()
        if rank == 0:
            check(library, library.ncclGetUniqueId(ctypes.byref(unique)))
            pipe.send(bytes(unique))
        unique = UniqueId.from_buffer_copy(pipe.recv())
        check(library, library.ncclCommInitRank(ctypes.byref(comm), size, unique, rank))
    at = ctypes.byref(ctypes.c_char.from_buffer(buffer))
    count = ctypes.c_size_t(len(buffer) // 2)
    while mode := pipe.recv():
        check(library, library.ncclAllReduce(at, at, count, BFLOAT16, SUM, comms[mode], None))
        payload, wire = ctypes.c_uint64(), ctypes.c_uint64()
        library.braidCommGetTraffic(comms[mode], ctypes.byref(payload), ctypes.byref(wire))
        pipe.send(payload.value / wire.value)
    for comm in comms.values():
        check(library, library.ncclCommDestroy(comm))


class Ranks:
    def __init__(self, build: Path, size: int, elements: int) -> None:
        context = multiprocessing.get_context("fork")
        self.buffers = [mmap.mmap(-1, 2 * elements) for _ in range(size)]
        self.pipes: list[Connection] = []
        self.processes = []
        self.errors: list[float] = []
        self.shrinking = 1.0
        for rank, buffer in enumerate(self.buffers):
            near, far = context.Pipe()
            arguments = build, rank, size, buffer, far
            self.processes.append(context.Process(target=serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(near)
            far.close()
        for _ in MODES:
            self.tell(self.pipes[0].recv())

    def tell(self, message: object) -> None:
        for pipe in self.pipes:
            pipe.send(message)

    def close(self) -> None:
        self.tell(None)
        for process in self.processes:
            process.join()

    def project(self, mode: str, weight: Any, values: Any) -> Any:
        """A linear layer whose columns are shared out among the ranks."""
        import torch

        size = len(self.buffers)
        views = [torch.frombuffer(buffer, dtype=torch.bfloat16) for buffer in self.buffers]
        shards = zip(views, values.chunk(size, -1), weight.chunk(size, 1), strict=True)
        for view, columns, matrix in shards:
            view.copy_((columns @ matrix.T).flatten())
        exact = torch.stack(views).float().sum(0).view(WINDOW, -1)
        self.tell(mode)
        self.shrinking = min(pipe.recv() for pipe in self.pipes)
        if any(buffer[:] != self.buffers[0][:] for buffer in self.buffers):
            raise OSError("the ranks got different bits")
        total = views[0].float().view(WINDOW, -1)
        # For each token, so that a few huge ones do not hide the rest.
        self.errors.append(float(((total - exact).norm(dim=1) / exact.norm(dim=1)).mean()))
        return total[None]


def measure(model: Any, windows: Any, ranks: Ranks, mode: str) -> dict[str, Any]:
    import torch

    for layer in model.model.layers:
        for linear in (layer.self_attn.o_proj, layer.mlp.down_proj):
            linear.forward = lambda values, on=linear: ranks.project(mode, on.weight, values)
    ranks.errors.clear()
    with torch.no_grad():
        losses = [float(model(row[None], labels=row[None]).loss) for row in windows]
    return {
        "ranks": len(ranks.buffers),
        "pack": mode,
        "payload_to_wire": round(ranks.shrinking, 3),
        "mean_error_percent": round(100 * sum(ranks.errors) / len(ranks.errors), 3),
        "worst_error_percent": round(100 * max(ranks.errors), 3),
        "perplexity": round(math.exp(sum(losses) / len(losses)), 4),
    }


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("build", type=Path)
    add("--model", default=MODEL, help="a name or folder, of Llama's kind (%(default)s)")
    add("--text", type=Path, default="/usr/share/common-licenses/GFDL-1.3", help="(%(default)s)")
    add("--windows", type=int, default=3, help=f"of {WINDOW} tokens each (%(default)s)")
    add("--ranks", type=int, nargs="+", choices=range(2, 9), default=[2, 4], help="(2 and 4)")
    return parser.parse_args()


def main() -> None:
    arguments = parse()
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = " ".join(arguments.text.read_text().split())
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids[0]
    if not 0 < arguments.windows * WINDOW <= len(tokens):
        raise OSError(f"{arguments.text} has 1 to {len(tokens) // WINDOW} windows")
    windows = tokens[: arguments.windows * WINDOW].view(-1, WINDOW)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32")
    for size in arguments.ranks:
        ranks = Ranks(arguments.build, size, WINDOW * model.config.hidden_size)
        for mode in MODES:
            print(json.dumps(measure(model, windows, ranks, mode)), flush=True)
        ranks.close()


if __name__ == "__main__":
    try:
        main()
    except (ImportError, OSError, EOFError) as error:
        sys.exit(f"bench/packing_error.py: {str(error) or 'a rank has ended'}")
