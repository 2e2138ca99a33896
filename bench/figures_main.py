"""Measures Braid against its targets into one JSON file, or draws such files into the docs."""

import argparse
import importlib.util
import json
import math
import signal
import sys
import time
from pathlib import Path
from typing import Any

import figures_draw
import figures_extras
import figures_parts
from figures_parts import PARTS, ROOT, Setup
from figures_targets import table_of_targets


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
    add("parts", nargs="*", metavar="PART", help=f"all, by default: {', '.join(PARTS)}")
    add("--build", type=Path, default=ROOT / "build", metavar="DIR")
    add("--out", type=Path, default=Path("figures.json"), metavar="FILE")
    add("--nccl", default=find_nccl(), metavar="LIB", help="the library to beat (%(default)s)")
    add("--seconds", type=float, default=math.inf, help="a limit for all parts together")
    add("--cpu", action="store_true", help="rehearse in host memory, with no graphs")
    add("--most", type=int, default=1 << 40, metavar="BYTES", help="leave out larger sizes")
    add("--draw", type=Path, nargs="*", metavar="FILE", help="the page, with these files' parts")
    add("--page", type=Path, default=ROOT / "docs/performance.md", help="and extras.md beside it")
    arguments = parser.parse_args()
    for name in arguments.parts:
        if name not in PARTS:
            parser.error(f"no part is called '{name}'; choose from {', '.join(PARTS)}")
    if arguments.draw is None and not (arguments.build / "braid").is_file():
        parser.error(f"{arguments.build} has no braid; build the target `figures` there")
    return arguments


def save(path: Path, parts: dict[str, Any]) -> None:
    lines = (f'"{name}":{json.dumps(part, separators=(",", ":"))}' for name, part in parts.items())
    draft = path.with_name(path.name + ".new")
    draft.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    draft.replace(path)


def measure(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    deadline = time.monotonic() + arguments.seconds
    machine = figures_parts.describe_machine(arguments.cpu)
    parts: dict[str, Any] = {}
    save(arguments.out, parts)
    for name in arguments.parts or PARTS:
        run, limit = PARTS[name]
        start = time.monotonic()
        end = min(deadline, start + limit)
        setup = Setup(arguments.build.resolve(), arguments.nccl, arguments.cpu, arguments.most, end)
        part = parts[name] = {"machine": machine, "date": time.strftime("%Y-%m-%d")}
        try:
            run(setup, part)
        except Exception as error:  # Whatever it was, the other parts are still worth having.
            part["fault"] = f"{type(error).__name__}: {error}"
        finally:
            part["seconds"] = round(time.monotonic() - start, 1)
            save(arguments.out, parts)
        print(f"{name}: {part['seconds']} s {part.get('fault', '')}", file=sys.stderr, flush=True)
    print(table_of_targets(parts))
    for heads, rows in figures_extras.tables(parts).values():
        if rows:
            print(f"\n{figures_draw.table(heads, rows)}")
    return int(any("fault" in part for part in parts.values()))


def draw(files: list[Path], page: Path) -> None:
    """The figures are kept beside the plots, so that measuring one part again loses no other."""
    kept = page.parent / "figures/measured.json"
    parts = json.loads(kept.read_text()) if kept.exists() else {}
    for path in files:
        parts.update(json.loads(path.read_text()))
    parts = {name: parts[name] for name in PARTS if name in parts}
    if not parts:
        raise ValueError("there are no figures to draw; name a file that --out wrote")
    figures_draw.draw(parts, page)
    kept.parent.mkdir(exist_ok=True)
    save(kept, parts)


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
