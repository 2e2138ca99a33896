#!/usr/bin/env python3
"""Times bf16 collectives packed and unpacked on rate-limited lab cables. See docs/performance.md.

A model's weights and activations need PyTorch and transformers; Gaussian and random data do not.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_DATA, DRAWN_DATA = ("weights", "activations"), ("gaussian", "random")
SHARDS = 2
TEXT = """The harbour froze in the second week of January, and the ferry stayed at its mooring for
the first time in nineteen years. Marta, who kept the timetable, walked out each morning with an
auger and wrote the thickness of the ice in a notebook: 11 cm on Monday, 14 on Wednesday, 23 by
the end of the month. "It will bear a horse," said her neighbour, "but will it bear the post van?"
Nobody wished to find out, so letters went by sledge. To estimate the load, square the thickness
and multiply by a constant that depends on the quality of the ice. def safe_load(cm): return 4 *
cm ** 2 In March the wind turned south, the channel opened overnight, and the engine started at
once."""


def sample_weights(model: Any, elements: int) -> Any:
    """The first rows of every matrix, each in proportion to its size."""
    import torch

    matrices = [tensor.flatten() for tensor in model.parameters() if tensor.dim() == 2]
    total = sum(map(len, matrices))
    return torch.cat([matrix[: len(matrix) * elements // total] for matrix in matrices])


def sample_activations(model: Any, tokens: Any, elements: int) -> Any:
    """What each of two tensor-parallel ranks would give to the all-reduces of some layers."""
    import torch

    shards: list[list[Any]] = [[] for _ in range(SHARDS)]

    def keep(module: Any, inputs: Any) -> None:
        halves = zip(inputs[0].chunk(SHARDS, -1), module.weight.chunk(SHARDS, 1), strict=True)
        for shard, (values, matrix) in zip(shards, halves, strict=True):
            shard.append((values @ matrix.T).flatten())

    layers = model.model.layers
    wanted = -(-elements // (2 * SHARDS * tokens.numel() * model.config.hidden_size))
    for layer in layers[:: max(len(layers) // wanted, 1)]:
        layer.self_attn.o_proj.register_forward_pre_hook(keep)
        layer.mlp.down_proj.register_forward_pre_hook(keep)
    model.model(tokens)
    return torch.cat([tensor for shard in shards for tensor in shard])


def write_samples(name: str, folder: Path, size: int) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        samples = sample_weights(model, size // 2), sample_activations(model, tokens, size // 2)
    for data, values in zip(MODEL_DATA, samples, strict=True):
        values.bfloat16().view(torch.int16).numpy().tofile(folder / data)


def measure(arguments: argparse.Namespace, folder: Path, data: str) -> Iterator[dict[str, Any]]:
    lab = [arguments.build / "braid", "lab", arguments.lab, "--rate", arguments.rate, "--"]
    bench = "braid bench all_gather,all_reduce -d bfloat16 --out-of-place --iters 2 -w 1 --rounds 3"
    bench += f" --sizes {arguments.mebibytes}M --json --with BRAID_PACK=lossless --against braid"
    settings = {k: v for k, v in os.environ.items() if not k.startswith(("NCCL_", "BRAID_"))}
    done = subprocess.run(
        [*lab, *bench.split(), "--data", folder / data if data in MODEL_DATA else data],
        env=settings | {"BRAID_DEVICE": "cpu"},
        stdout=subprocess.PIPE,
        check=True,
        timeout=900,
    )
    for row in json.loads(done.stdout)["rows"]:
        packed = row["out_of_place"]
        yield {
            "data": data,
            "operation": row["operation"],
            "plain_ms": packed["against"]["time_us"] / 1e3,
            "packed_ms": packed["time_us"] / 1e3,
            "speed": packed["ratio"],
            "bytes": packed["payload_bytes"] / packed["wire_bytes"],
            "target": 0.97 if data == "random" else 1.3,
            "load": os.getloadavg()[0],
        }


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("build", type=Path)
    add("data", nargs="*", help=f"of {', '.join(MODEL_DATA + DRAWN_DATA)}; all by default")
    add("--model", default=MODEL, help="a name or folder, of Llama's kind (%(default)s)")
    add("--lab", default="pair", help="the cluster (%(default)s)")
    add("--rate", default="20M", help="bits a second for each half of a cable (%(default)s)")
    add("--mebibytes", type=int, choices=(4, 8, 16, 32), default=8, help="in a call (%(default)s)")
    add("--keep", type=Path, metavar="FOLDER", help="only write the model's samples there")
    add("--json", action="store_true", help="print a line of JSON for each row")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.data) - {*MODEL_DATA, *DRAWN_DATA}:
        parser.error(f"there is no data called {', '.join(unknown)}")
    if not (arguments.build / "braid").is_file():
        parser.error(f"{arguments.build} has no braid; run make")
    arguments.data = arguments.data or MODEL_DATA + DRAWN_DATA
    return arguments


def main() -> None:
    arguments = parse()
    line = "{data:12}{operation:11}{plain_ms:9.0f}{packed_ms:10.0f}{speed:7.2f}{target:7.2f}"
    line += "{bytes:13.3f}{load:6.1f}"
    if arguments.keep:
        arguments.keep.mkdir(parents=True, exist_ok=True)
        write_samples(arguments.model, arguments.keep, arguments.mebibytes << 20)
        return
    with tempfile.TemporaryDirectory() as folder:
        if set(arguments.data) & set(MODEL_DATA):
            write_samples(arguments.model, Path(folder), arguments.mebibytes << 20)
        if not arguments.json:
            print("data        operation   plain ms packed ms  speed target payload/wire  load")
        for data in arguments.data:
            for row in measure(arguments, Path(folder), data):
                print(json.dumps(row) if arguments.json else line.format_map(row), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (ImportError, OSError, subprocess.SubprocessError) as error:
        sys.exit(f"bench/packing.py: {error}")
