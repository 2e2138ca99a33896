"""One rank of a lab pair: a matrix product beside long all-reduces, and Braid's kernels' shapes.

PyTorch supplies the tensors and the product. Rank 0 prints a line of JSON for each figure.
"""

import argparse
import ctypes
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from figures_torch import RANK, Communicator, await_file, report

LARGE, REDUCTIONS = 128 << 20, 24
# How often each side is multiplied. On Hopper, cuBLAS runs the first in clusters of blocks. Rows of
# the second are not aligned for that, so it gets independent blocks.
PRODUCTS = {8192: 40, 8190: 12}
IDLE_CYCLES = 500_000_000
DECODE_SIZES = (1 << 10, 4 << 10, 16 << 10, 64 << 10)
SETTINGS: tuple[dict[str, str], ...] = ({}, {"BRAID_PACK": "off"}, {"NCCL_MAX_CTAS": "2"})
CAPTURE_RELAXED, KERNEL_NODE, REGISTERS = 2, 0, 4  # As in cuda.h.


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", ctypes.c_void_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("rest", ctypes.c_void_p * 4),
    )


def driver(name: str, *arguments: Any) -> None:
    if error := getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments):
        raise RuntimeError(f"{name}: CUDA error {error}")


def kernels_of(comm: Communicator, source: Any, target: Any) -> Iterator[dict[str, int]]:
    """What a call really launches, read from a graph of it that is never run."""
    stream = torch.cuda.Stream()
    handle, graph = ctypes.c_void_p(stream.cuda_stream), ctypes.c_void_p()
    with torch.cuda.stream(stream):
        driver("cuStreamBeginCapture_v2", handle, CAPTURE_RELAXED)
        comm.sum(source, target)
        driver("cuStreamEndCapture", handle, ctypes.byref(graph))
    count = ctypes.c_size_t()
    driver("cuGraphGetNodes", graph, None, ctypes.byref(count))
    nodes = (ctypes.c_void_p * count.value)()
    driver("cuGraphGetNodes", graph, nodes, ctypes.byref(count))
    for node in map(ctypes.c_void_p, nodes):
        kind, registers, kernel = ctypes.c_int(), ctypes.c_int(), KernelNode()
        driver("cuGraphNodeGetType", node, ctypes.byref(kind))
        if kind.value == KERNEL_NODE:
            driver("cuGraphKernelNodeGetParams_v2", node, ctypes.byref(kernel))
            function = ctypes.c_void_p(kernel.function)
            driver("cuFuncGetAttribute", ctypes.byref(registers), REGISTERS, function)
            shape = {"blocks": kernel.grid[0], "threads": kernel.block[0]}
            yield shape | {"registers": registers.value}
    driver("cuGraphDestroy", graph)


def marked() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def multiply(matrices: Any) -> tuple[Any, Any]:
    """Only rank 0 does, as on a GPU of its own."""
    start = marked()
    for _ in range(PRODUCTS[matrices.shape[1]] if RANK == 0 else 0):
        torch.mm(matrices[0], matrices[1], out=matrices[2])
    return start, marked()


def teraflops(side: int, start: Any, end: Any) -> float:
    return round(2 * side**3 * PRODUCTS[side] / float(start.elapsed_time(end)) / 1e9, 1)


def reduce(comm: Communicator, source: Any, target: Any, count: int) -> list[Any]:
    """On a stream of their own, with the higher priority. Gives the end of each."""
    ends = []
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        for _ in range(count):
            comm.sum(source, target)
            ends.append(marked())
    return ends


def rate_of(ends: list[Any]) -> float | None:
    """GB/s."""
    if len(ends) < 2:
        return None
    return round((len(ends) - 1) * LARGE / float(ends[0].elapsed_time(ends[-1])) / 1e6, 2)


def warm_matrices(side: int) -> Any:
    matrices = torch.randn(3, side, side, dtype=torch.bfloat16, device="cuda")
    multiply(matrices)
    torch.cuda.synchronize()
    return matrices


def measure_floor(side: int) -> None:
    """What the product loses to any kernel that is resident, however little that does."""
    matrices = warm_matrices(side)
    alone = multiply(matrices)
    torch.cuda._sleep(1)  # This loads its kernel.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        torch.cuda._sleep(IDLE_CYCLES)
        woken = marked()
    start, end = multiply(matrices)
    torch.cuda.synchronize()
    report(
        product="One idle thread",
        side=side,
        alone=teraflops(side, *alone),
        beside=teraflops(side, start, end),
        covered=start.elapsed_time(woken) > start.elapsed_time(end),
    )


def measure(name: str, comm: Communicator, source: Any, stem: Path) -> None:
    for side in PRODUCTS:
        measure_side(name, comm, source, side, stem.with_suffix(f".{side}"))


def measure_side(name: str, comm: Communicator, source: Any, side: int, go: Path) -> None:
    matrices = warm_matrices(side)
    target = torch.zeros_like(source)
    ends_alone = reduce(comm, source, target, 6)[2:]
    torch.cuda.synchronize()
    alone = multiply(matrices)
    target.zero_()
    torch.cuda.synchronize()
    # Rank 1 waits here and not in a kernel, which would run beside the product that is alone.
    if RANK == 0:
        go.touch()
    await_file(go)
    ends = reduce(comm, source, target, REDUCTIONS)
    start, end = multiply(matrices)
    torch.cuda.synchronize()
    if not torch.equal(target, source + source):
        raise RuntimeError(f"a wrong sum from {name}")
    if RANK == 0:
        length = start.elapsed_time(end)
        meanwhile = [each for each in ends if 0 < start.elapsed_time(each) < length]
        report(
            product=name,
            side=side,
            alone=teraflops(side, *alone),
            beside=teraflops(side, start, end),
            covered=start.elapsed_time(ends[-1]) > length,
            rate_alone=rate_of(ends_alone),
            rate_beside=rate_of(meanwhile),
        )


def measure_braid(path: str, settings: dict[str, str], source: Any, stem: Path) -> None:
    """A library reads its settings once, so each set has a copy of its own."""
    name = ", ".join(["Braid", *(f"`{key}={value}`" for key, value in settings.items())])
    os.environ.update(settings)
    comm = Communicator(str(shutil.copy(path, f"{stem}-{RANK}.so")), 2, stem)
    measure(name, comm, source, stem)
    target = torch.empty_like(source)
    for size in (LARGE,) if settings else (*DECODE_SIZES, LARGE):
        for kernel in kernels_of(comm, source[: size // 2], target[: size // 2]):
            report(kernel=name, size=size, **kernel)
    comm.close()
    for key in settings:
        del os.environ[key]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="an empty one, through which the ranks meet")
    parser.add_argument("nccl")
    parser.add_argument("braid", nargs="?", help="without it, only NCCL is measured")
    arguments = parser.parse_args()
    if RANK != 0:  # It stands for another GPU, so it need not take the SMs that rank 0 may use.
        os.environ.pop("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", None)
    torch.manual_seed(0)
    # Drawn on the host, where the values do not depend on the number of SMs.
    source = torch.randn(1 << 20).bfloat16().cuda().repeat(LARGE // 2 >> 20)
    report(multiprocessors=torch.cuda.get_device_properties(0).multi_processor_count)
    for side in PRODUCTS if RANK == 0 and arguments.braid else ():
        measure_floor(side)
    comm = Communicator(arguments.nccl, 2, arguments.folder / "nccl")
    if hasattr(comm.library, "braidGetVersion"):
        raise RuntimeError(f"{arguments.nccl} is Braid, not NCCL")
    limit = os.environ.get("NCCL_MAX_CTAS")
    name = f"NCCL, `NCCL_MAX_CTAS={limit}`" if limit else "NCCL"
    measure(name, comm, source, arguments.folder / "nccl")
    comm.close()
    for index, settings in enumerate(SETTINGS if arguments.braid else ()):
        measure_braid(arguments.braid, settings, source, arguments.folder / f"braid-{index}")


if __name__ == "__main__":
    main()
