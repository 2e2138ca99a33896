"""Measures Braid and its peers into one JSON file, or draws such files into the docs."""

import argparse
import importlib.util
import json
import math
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import figures_draw
import figures_extras
import figures_parts
import figures_probes
import figures_profiles
import figures_rdma
import figures_rdma_tables
import figures_verdicts
from figures_parts import PARTS, ROOT, Record, Setup
from figures_targets import table_of_targets

GROUPS = {"rdma": [*figures_rdma.PARTS], "targets": [*figures_rdma.PARTS, *figures_probes.PARTS]}
NAMES = [*GROUPS["targets"], *PARTS]
SMOKE_SECONDS = 25


def find_nccl() -> str:
    """PyTorch's own, so that every part meets the same one. Else the loader's choice."""
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec and spec.submodule_search_locations) or ():
        if (path := Path(folder, "nccl/lib/libnccl.so.2")).is_file():
            return str(path)
    return "libnccl.so.2"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/figures", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"targets, rdma, or of {', '.join(NAMES)} (all)")
    add("--build", type=Path, default=ROOT / "build", metavar="DIR")
    add("--out", type=Path, default=Path("figures.json"), metavar="FILE")
    add("--nccl", default=find_nccl(), metavar="LIB", help="the library to beat (%(default)s)")
    add("--second-nccl", metavar="LIB", help="another version, for the parts on RDMA")
    add("--pcie-rate", metavar="RATE", help="of each PCIe link, as for `braid lab`")
    add("--rate", help="of each half, likewise")
    add(
        "--gpu-percent",
        type=int,
        default=37,
        metavar="N",
        help="of the SMs, for each rank in the lab (%(default)s: 48 of 132)",
    )
    add(
        "--data",
        type=Path,
        metavar="FILE",
        help="raw bf16, for the calls on RDMA (Gaussian values)",
    )
    add("--smoke", action="store_true", help="only try a few runs on RDMA, briefly")
    add("--seconds", type=float, default=math.inf, help="a limit for all parts together")
    add("--cpu", action="store_true", help="rehearse in host memory, with no graphs")
    add("--most", type=int, default=1 << 40, metavar="BYTES", help="leave out larger sizes")
    add("--draw", type=Path, nargs="*", metavar="FILE", help="the page, with these files' parts")
    add("--page", type=Path, default=ROOT / "docs/performance.md", help="also its README")
    arguments = parser.parse_intermixed_args()
    for name in arguments.parts:
        if name not in (*GROUPS, *NAMES):
            parser.error(f"no part is called '{name}'; choose from {', '.join([*GROUPS, *NAMES])}")
    if arguments.smoke and arguments.parts:
        parser.error("--smoke chooses its own runs, so name no part")
    if not 1 <= arguments.gpu_percent <= 100:
        parser.error("--gpu-percent takes 1 to 100")
    if arguments.data and not arguments.data.is_file():
        parser.error(f"--data: {arguments.data} is not a file")
    arguments.parts = [each for name in arguments.parts for each in GROUPS.get(name, [name])]
    if arguments.draw is None and not (arguments.build / "braid").is_file():
        parser.error(f"{arguments.build} has no braid; build the target `figures` there")
    return arguments


def save(path: Path, parts: dict[str, Any]) -> None:
    lines = (f'"{name}":{json.dumps(part, separators=(",", ":"))}' for name, part in parts.items())
    draft = path.with_name(path.name + ".new")
    draft.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    draft.replace(path)


def attempt(name: str, work: Callable[[], None], record: Record) -> None:
    start = time.monotonic()
    try:
        work()
    except Exception as error:  # Whatever it was, the rest is still worth having.
        record["fault"] = f"{type(error).__name__}: {error}"
    record["seconds"] = round(time.monotonic() - start, 1)
    print(f"{name}: {record['seconds']} s {record.get('fault', '')}", file=sys.stderr, flush=True)


def within(setup: Setup, seconds: float) -> Setup:
    return replace(setup, deadline=min(setup.deadline, time.monotonic() + seconds * setup.patience))


def measure_launch(
    launch: figures_rdma.Launch, setup: Setup, about: Record, parts: dict[str, Any]
) -> None:
    fresh = about | {"data": setup.data_name, "runs": []}
    part = parts.setdefault(f"rdma-{launch.topology}", fresh)
    label = "Braid" if not launch.nccl else "NCCL" if launch.nccl == setup.nccl else "Second NCCL"
    run: Record = {"label": label}
    attempt(str(launch), partial(figures_rdma.measure, launch, setup, run), run)
    part["runs"].append(run)
    part.pop("fault", None)
    if fault := figures_rdma.fault_of(launch.topology, part["runs"]):
        part["fault"] = fault


def measure_in_lab(
    arguments: argparse.Namespace, setup: Setup, about: Record, parts: dict[str, Any]
) -> None:
    """What matters most comes first, so that a limit on the time costs the least."""
    peers = arguments.nccl, arguments.second_nccl
    topologies = [each for name, each in figures_rdma.PARTS.items() if name in arguments.parts]
    launches = list(figures_rdma.launches(topologies, *peers))
    launches = list(figures_rdma.smoke_launches(*peers)) if setup.smoke else launches
    about = about | {"pcie_rate": arguments.pcie_rate, "rate": arguments.rate}
    # The lab has the shorter limit, since it writes its report when it ends the ranks itself.
    limit = figures_rdma.RUN_SECONDS + 2
    for turn, probes in enumerate((figures_probes.FOR_TARGETS, figures_probes.FOR_PROFILES, {})):
        for launch in launches:
            # A second version only adds to the first's figures.
            if turn != (2 if launch.nccl not in (None, setup.nccl) else launch.turn):
                continue
            measure_launch(launch, within(setup, limit), about, parts)
            save(arguments.out, parts)
        for name in (name for name in probes if name in arguments.parts):
            parts[name] = dict(about)
            attempt(name, partial(probes[name], within(setup, limit), parts[name]), parts[name])
            save(arguments.out, parts)


def print_tables(parts: dict[str, Any]) -> None:
    if parts.keys() & PARTS.keys():
        print(table_of_targets(parts), end="\n\n")
    rdma = figures_rdma_tables
    tables = [make(parts) for make in (rdma.headline, rdma.all_reduce, rdma.steps, rdma.tunings)]
    if parts.keys() & set(GROUPS["targets"]):
        tables += [*figures_profiles.tables(parts).values(), figures_verdicts.table(parts)]
    texts = [figures_draw.table(*cells) for cells in tables]
    texts += [figures_draw.table(*cells) for cells in figures_extras.tables(parts).values()]
    print(*(text for text in texts if text != figures_draw.NOTHING), sep="\n\n")


def measure(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    rates = {"--pcie-rate": arguments.pcie_rate, "--rate": arguments.rate}
    setup = Setup(
        arguments.build.resolve(),
        arguments.nccl,
        arguments.cpu,
        arguments.most,
        deadline=time.monotonic() + arguments.seconds,
        lab_rates=[f"{option}={rate}" for option, rate in rates.items() if rate],
        smoke=arguments.smoke,
        gpu_percent=arguments.gpu_percent,
        data=arguments.data and arguments.data.resolve(),
    )
    if setup.smoke:
        setup = within(setup, SMOKE_SECONDS)
    about: Record = {"machine": figures_parts.describe_machine(arguments.cpu)}
    about |= {"date": time.strftime("%Y-%m-%d")} | ({"smoke": True} if setup.smoke else {})
    arguments.parts = [] if setup.smoke else list(dict.fromkeys(arguments.parts or NAMES))
    parts: dict[str, Any] = {}
    save(arguments.out, parts)
    for name in filter(PARTS.__contains__, arguments.parts):
        run, limit = PARTS[name]
        parts[name] = dict(about)
        attempt(name, partial(run, within(setup, limit), parts[name]), parts[name])
        save(arguments.out, parts)
    measure_in_lab(arguments, setup, about, parts)
    print_tables(parts)
    return int(any("fault" in part for part in parts.values()))


def draw(files: list[Path], page: Path) -> None:
    """The figures are kept beside the plots, so that measuring one part again loses no other."""
    kept = page.parent / "figures/measured.json"
    parts = json.loads(kept.read_text()) if kept.exists() else {}
    for path in files:
        parts.update(json.loads(path.read_text()))
    known = [*NAMES, *figures_rdma_tables.VLLM_PARTS]
    if unknown := parts.keys() - known:
        raise ValueError(f"no part is called '{min(unknown)}'")
    if any(part.get("smoke") for part in parts.values()):
        raise ValueError("a smoke test's figures are too brief to draw")
    parts = {name: parts[name] for name in known if name in parts}
    if not parts:
        raise ValueError("there are no figures to draw; name a file that --out wrote")
    figures_draw.draw(parts, page)
    kept.parent.mkdir(exist_ok=True)
    save(kept, {name: figures_rdma_tables.without_logs(part) for name, part in parts.items()})


def main() -> int:
    arguments = parse()
    try:
        if arguments.draw is None:
            return measure(arguments)
        draw(arguments.draw, arguments.page)
    except (OSError, ValueError, ImportError) as error:
        print(f"bench/figures: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
