"""Times a tensor-parallel decode that is replayed from a CUDA graph, and checks its logits.

Start one for each rank, with torchrun or compare.py. The default shape is Llama 3 8B's with a
smaller vocabulary. Exits with 1 if the check fails.
"""

import argparse
import ctypes
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accuracy import Logits, judge, logits_for, missing, stale
from compare import GAIN
from model import NORM_EPSILON, AddNorm, Decoder, Reduce, Shape, Weights, eager_add_norm, no_reduce

CHECKED_TOKENS = 12
WARM_UP_STEPS = 2


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default, meaning in (
        ("--layers", 32, "layers, each with two all-reduces"),
        ("--hidden", 4096, "width of the residual stream"),
        ("--heads", 32, "query heads"),
        ("--kv-heads", 8, "key and value heads"),
        ("--ffn", 14336, "width inside the MLP"),
        ("--vocab", 32000, "size of the vocabulary"),
        ("--batch", 1, "sequences decoded together"),
        ("--tokens", 64, "steps in a timed run"),
        ("--runs", 3, "timed runs, of which the median counts"),
        ("--seed", 1, "seed of the weights and the checked tokens"),
    ):
        parser.add_argument(flag, type=positive, default=default, help=f"{meaning} ({default})")
    parser.add_argument("--cpu", action="store_true", help="use Gloo, with no GPU and no graph")
    parser.add_argument(
        "--fused",
        action="store_true",
        help="keep residuals in bf16, use Braid's fused all-reduce and RMSNorm, and time it "
        "against an all-reduce followed by one kernel that adds and normalises",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report here")
    parser.add_argument("--store", metavar="FILE", help="meet through this file, not torchrun")
    arguments = parser.parse_args()

    if not {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
        parser.error("RANK, LOCAL_RANK or WORLD_SIZE is not set: use torchrun or compare.py")
    arguments.rank, arguments.ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if arguments.ranks < 2:
        parser.error("tensor parallelism needs at least 2 ranks")
    if not arguments.cpu and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --cpu runs without one")
    if arguments.cpu and arguments.fused:
        parser.error("--fused needs a GPU")
    arguments.stream = torch.bfloat16 if arguments.fused else torch.float32
    arguments.context = max(arguments.tokens, CHECKED_TOKENS)
    arguments.shape = Shape(*(getattr(arguments, field.name) for field in fields(Shape)))
    try:
        arguments.shape.check(arguments.ranks)
    except ValueError as error:
        parser.error(str(error))
    return arguments


def join(arguments: argparse.Namespace) -> torch.device:
    device = torch.device("cpu")
    if not arguments.cpu:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        # Otherwise cuBLAS may round partial sums to bf16 for some shapes and not for others.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    dist.init_process_group(
        "gloo" if arguments.cpu else "nccl",
        store=dist.FileStore(arguments.store, arguments.ranks) if arguments.store else None,
        rank=arguments.rank,
        world_size=arguments.ranks,
    )
    return device


def loaded_nccl() -> str:
    """Names the library that answers to NCCL's soname in this process."""
    try:
        library = ctypes.CDLL("libnccl.so.2", mode=os.RTLD_NOLOAD)
    except OSError:
        return "NCCL, linked statically"
    if hasattr(library, "braidGetVersion"):
        library.braidGetVersion.restype = ctypes.c_char_p
        return f"Braid {library.braidGetVersion().decode()}"
    code = ctypes.c_int()
    library.ncclGetVersion(ctypes.byref(code))
    return f"NCCL {code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def all_reduce(_number: int, partial: torch.Tensor) -> None:
    dist.all_reduce(partial)


def fused_add_norm(partial: torch.Tensor, stream: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    """It does the all-reduce too."""
    from braid.fused import all_reduce_rms_norm

    return all_reduce_rms_norm(partial, stream, gain, NORM_EPSILON)


@contextmanager
def captured(decoder: Decoder, reduce: Reduce, add_norm: AddNorm) -> Iterator[Callable[[], None]]:
    """Gives a function that replays one step."""
    if decoder.weights.device.type != "cuda":
        yield lambda: decoder.step(reduce, add_norm)
        return

    # A capture may not create the communicator or cuBLAS's workspace for its stream.
    decoder.restart()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            decoder.step(reduce, add_norm)
    torch.cuda.synchronize()

    # In the default mode, a CUDA call by PyTorch's watchdog thread could spoil the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        decoder.step(reduce, add_norm)
    try:
        yield graph.replay
        torch.cuda.synchronize()
    finally:
        graph.reset()  # NCCL cannot destroy a communicator while a graph refers to it.


def seconds_per_step(decoder: Decoder, step: Callable[[], None], steps: int) -> float:
    decoder.restart()
    together = torch.zeros(1, device=decoder.weights.device)
    dist.all_reduce(together)
    together.item()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    decoder.position.item()  # Waits for the GPU.
    return (time.perf_counter() - start) / steps


def run_part(
    weights: Weights, tokens: torch.Tensor, arguments: argparse.Namespace
) -> tuple[Logits, dict[str, float]]:
    decoder, shape = Decoder(weights, stream=arguments.stream), weights.shape
    steps, runs = arguments.tokens, arguments.runs
    add_norm: AddNorm = eager_add_norm
    ways: list[tuple[Reduce, AddNorm]] = [(all_reduce, add_norm)]
    if arguments.fused:
        import kernel

        add_norm = kernel.add_norm
        ways = [(no_reduce, fused_add_norm), (all_reduce, add_norm)]
    with ExitStack() as graphs:
        replays = [graphs.enter_context(captured(decoder, *way)) for way in ways]
        replayed = torch.stack([logits_for(tokens, decoder, replay) for replay in replays])
        replays.append(graphs.enter_context(captured(decoder, no_reduce, add_norm)))
        replays[-1]()  # The first replay also uploads the graph.
        # The ways take turns, so that a drift in the machine's speed favours none.
        rounds = [[seconds_per_step(decoder, r, steps) for r in replays] for _ in range(runs)]
    whole, *others, alone = (statistics.median(times) for times in zip(*rounds, strict=True))

    everyone = [torch.empty_like(replayed) for _ in range(weights.ranks)]
    dist.all_gather(everyone, replayed)

    def spoiled(reduce: Reduce) -> torch.Tensor:
        return logits_for(tokens, decoder, lambda: decoder.step(reduce))

    # The last all-reduce is the one whose fault no later layer can amplify.
    last = shape.all_reduces - 1
    logits = Logits(
        replayed=torch.stack(everyone),
        if_missing=spoiled(missing(all_reduce, last)),
        if_stale=spoiled(stale(all_reduce, last)),
    )
    decoder.position.item()
    speed = {
        "tokens_per_second": shape.batch / whole,
        "step_ms": whole * 1e3,
        "collectives_ms": (whole - alone) * 1e3,
        "all_reduce_us": (whole - alone) * 1e6 / shape.all_reduces,
    }
    for separate in others:
        speed |= {"separate_ms": separate * 1e3, "gain": separate / whole - 1}
    return logits, speed


def describe(report: dict[str, Any]) -> str:
    return (
        "{library}, {ranks} ranks on {device}: {tokens_per_second:.1f} tokens/s\n"
        "a step takes {step_ms:.2f} ms, of which {collectives_ms:.2f} in {all_reduces} all-reduces "
        "of {all_reduce_bytes} bytes ({all_reduce_us:.1f} us each)\n"
        "logits are {error:.2%} from the one-process model's, and {tolerance:.2%} is allowed "
        "(one all-reduce missing: {error_if_missing:.2%}; one stale: {error_if_stale:.2%})"
        + (f"\n{GAIN}" if "gain" in report else "")
    ).format_map(report)


def main() -> None:
    arguments = parse_arguments()
    shape, seed, device = arguments.shape, arguments.seed, join(arguments)
    random = torch.Generator().manual_seed(seed)
    tokens = torch.randint(shape.vocab, (CHECKED_TOKENS, shape.batch), generator=random).to(device)

    part = Weights(shape, seed, device, arguments.rank, arguments.ranks)
    logits, speed = run_part(part, tokens, arguments)
    del part
    dist.destroy_process_group()
    if arguments.rank != 0:
        return

    accuracy = judge(logits, tokens, Weights(shape, seed, device), arguments.stream)
    report = {
        "library": "Gloo" if arguments.cpu else loaded_nccl(),
        "device": "the CPU" if arguments.cpu else torch.cuda.get_device_name(device),
        "ranks": arguments.ranks,
        "shape": asdict(shape),
        "all_reduces": shape.all_reduces,
        "all_reduce_bytes": shape.batch * shape.hidden * torch.bfloat16.itemsize,
        **speed,
        **asdict(accuracy),
    }
    print(describe(report), flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    sys.exit(accuracy.fault())


if __name__ == "__main__":
    main()
