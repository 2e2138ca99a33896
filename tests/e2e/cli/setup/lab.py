"""Runs each test on node 0 of a lab of its own. Nothing here starts `braid` outside one."""

import concurrent.futures
import contextlib
import fnmatch
import json
import os
import subprocess
import sys
import time
from pathlib import Path

BUILD = Path(os.environ["BUILD"])
LAB = Path("/run/braid-lab")
SCRATCH = LAB / "scratch"
RSH = SCRATCH / "rsh"
PATIENCE = 240
BARE = "--addresses none --mtu 1500 --rate 100M"
SKIPPED = 77
HALVES = A0, A1, B0, B1 = "enp1s0f0np0", "enP2p1s0f0np0", "enp1s0f1np1", "enP2p1s0f1np1"
tests = {}


def lab(*clusters):
    """Registers a test, once for each of these arguments of `braid lab`."""

    def register(function):
        for cluster in clusters:
            tests[f"{function.__name__} [{cluster}]"] = cluster, function

    return register


def guard():
    inside = (LAB / "nodes").exists() and os.environ.get("BRAID_ROOT") == str(root(0))
    assert inside, "this runs only inside a lab"


def root(node):
    return LAB / f"node{node}"


def nodes():
    return range(len(json.loads(run(["braid", "lab", "report"]).stdout)["nodes"]))


def run(words, status=0, says="", **more):
    guard()
    more.setdefault("input", "")
    done = subprocess.run(
        words, capture_output=True, text=True, timeout=PATIENCE, check=False, **more
    )
    told = f"{words} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    assert status is None or done.returncode == status, told
    assert says in done.stdout + done.stderr, f"no '{says}' in: {told}"
    return done


def on(node, line, status=0):
    return run(["braid", "lab", "exec", f"node{node}", line], status).stdout


def reach(hosts=None):
    guard()
    return ["--hosts", hosts or ",".join(f"node{n}" for n in nodes()), "--rsh", str(RSH)]


def braid(words, hosts=None, **more):
    return run(["braid", *words.split(), *reach(hosts)], **more)


def plant(node, path, text, mode=0o644):
    """Writes a file under the node's BRAID_ROOT."""
    file = root(node) / path.lstrip("/")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    file.chmod(mode)
    return file


def export(node, **settings):
    """Adds to what the node's logins find in their environment."""
    root(node).mkdir(exist_ok=True)
    with (root(node) / "profile").open("a") as file:
        file.writelines(f"export {name}='{value}'\n" for name, value in settings.items())


def firewall(node, rule):
    chain = "add table inet t; add chain inet t c { type filter hook input priority 0; }"
    on(node, f"nft 'flush ruleset; {chain}; add rule inet t c {rule}'")


def addresses(node):
    devices = json.loads(on(node, "ip -j address"))
    return {
        device["ifname"]: sorted(
            f"{one['local']}/{one['prefixlen']}"
            for one in device["addr_info"]
            if one["family"] == "inet"
        )
        for device in devices
    }


def state(node):
    """All that `up` may change. Empty locks and their folder aside, that includes every file."""
    links = json.loads(on(node, "ip -j link"))
    return {
        "links": {
            one["ifname"]: (one["mtu"], "UP" in one["flags"], one.get("master")) for one in links
        },
        "addresses": addresses(node),
        "routes": sorted(
            on(node, "ip -4 route show table all").replace(" linkdown", "").splitlines()
        ),
        "settings": on(node, "cd /proc/sys/net/ipv4/conf; grep . */arp_* */forwarding */rp_filter"),
        "files": {
            str(path): (path.read_bytes(), path.lstat().st_mode)
            for path in root(node).rglob("*")
            if path.is_file() and path.suffix != ".lock"
        },
    }


def states():
    return [state(node) for node in nodes()]


def same(found, expected):
    assert found == expected, f"\n   found {found}\nexpected {expected}"


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE / 2
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def doctor(*expected, flags="", hosts=None, advice=(), says=""):
    """Expects these faults and this advice, each as `code node [interface]`, and no more."""
    done = braid(f"doctor --json {flags}", hosts, status=None, says=says)
    report = json.loads(done.stdout)
    for level, wanted in ("fault", expected), ("advice", advice):
        found = [one for one in report["findings"] if one["level"] == level]
        names = [f"{one['code']} {one['node']} {one['interface'] or ''}".strip() for one in found]
        assert sorted(names) == sorted(wanted), (
            f"{names}, not {wanted}:\n{json.dumps(found, indent=1)}"
        )
        assert all(one["seen"] and one["mend"] and one["confirm"] for one in found)
    same(done.returncode, 1 if expected else 0)
    return report


def run_inside(name):
    guard()
    RSH.write_text(
        '#!/bin/sh\nexec braid lab exec "$1" '
        "'PATH=$BRAID_ROOT/bin:$PATH; "
        '! [ -e $BRAID_ROOT/profile ] || . $BRAID_ROOT/profile;\' "$2"\n'
    )
    RSH.chmod(0o755)
    # The machine's own docker, and its images, are no part of the lab.
    (LAB / "bin/docker").symlink_to("/bin/false")
    tests[name][1]()


def run_outside(name):
    settings = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("NCCL_", "BRAID_", "GLOO_", "SSH_", "KUBERNETES_"))
    }
    settings |= {"BRAID_DEVICE": "cpu", "PATH": settings["PATH"] + ":/usr/sbin:/sbin"}
    start = time.monotonic()
    done = subprocess.run(
        [
            BUILD / "braid",
            "lab",
            *tests[name][0].split(),
            "--ranks",
            "0",
            "--timeout",
            str(PATIENCE),
            "--",
            sys.executable,
            "-B",
            sys.argv[0],
            "--inside",
            name,
        ],
        env=settings,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        check=False,
    )
    verdict = "FAILED" if done.returncode else "ok"
    print(
        f"{verdict:6} {time.monotonic() - start:4.1f} s  {name}\n{done.stdout}", end="", flush=True
    )
    return done.returncode == 0


@contextlib.contextmanager
def a_job_on(node):
    hold = (
        f"import ctypes, sys; n = ctypes.CDLL('{BUILD}/libnccl.so.2'); "
        "assert n.ncclCommInitAll((ctypes.c_void_p * 2)(), 2, None) == 0; "
        "print(flush=True); sys.stdin.read()"
    )
    with subprocess.Popen(
        ["braid", "lab", "exec", f"node{node}", f'python3 -c "{hold}"'],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as job:
        assert job.stdout.readline()
        yield


def main():
    """Arguments are patterns for the tests' names."""
    if sys.argv[1:2] == ["--inside"]:
        return run_inside(sys.argv[2])
    trial = subprocess.run(
        [BUILD / "braid", "lab", "pair", "--", "true"], capture_output=True, text=True, check=False
    )
    if trial.returncode and "cannot make namespaces" in trial.stderr:
        print(f"skipped: {trial.stderr}")
        sys.exit(SKIPPED)
    names = [
        name
        for name in tests
        if any(fnmatch.fnmatch(name, f"{one}*") for one in sys.argv[1:] or ["*"])
    ]
    # They mostly wait.
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        sys.exit(0 if names and all(list(pool.map(run_outside, names))) else 1)
