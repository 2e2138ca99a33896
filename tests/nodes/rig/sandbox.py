"""Namespaces, a folder and a cgroup of the program's own, which go however it ends."""

import fcntl
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SETTING = "BRAID_NODES_FOLDER"

# It waits for the folder's lock, in a session of its own, so it outlives a program that is killed.
JANITOR = """
flock "$1" true
while grep -qs 'populated 1' "$2/cgroup.events"; do sleep 0.1; done
find "$2" -depth -type d -delete
rm -rf --one-file-system "$1"
"""


def host(*words, **options):
    """Runs a program beside the machines, and returns its output."""
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def system():
    return Path(os.environ["BRAID_NODES_SYSTEM"])


def folder():
    assert SETTING in os.environ, "call rig.main() or rig.enter() first"
    return Path(os.environ[SETTING])


def cgroup_of(path):
    mount = host("findmnt", "--noheadings", "--first-only", "--types=cgroup2", "--output=TARGET")
    return Path(mount.strip(), f"braid-nodes-{path.name}")


def enter():
    """Runs this program again in its sandbox, and returns only there."""
    if SETTING in os.environ:
        return
    if obstacle := host(HERE / "obstacle"):
        print("skipped:", obstacle, end="")
        sys.exit(77)
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    os.environ["BRAID_NODES_SYSTEM"] = host(HERE / "make-system").strip()
    running = system().with_name("nodes-running")
    running.mkdir(exist_ok=True)
    os.environ[SETTING] = tempfile.mkdtemp(dir=running, prefix="")
    fcntl.flock(os.open(folder(), os.O_RDONLY), fcntl.LOCK_EX)
    cgroup = cgroup_of(folder())
    quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    subprocess.run(
        ["setsid", "--fork", "sh", "-c", JANITOR, "sh", folder(), cgroup], check=True, **quiet
    )
    cgroup.mkdir()

    # The death of this process kills unshare, and so the shell, and so all in its namespace.
    tied = ["setpriv", "--pdeathsig=KILL", "unshare", "--kill-child"]
    namespaces = ["--net", "--mount", "--pid", "--mount-proc"]
    # A first process must collect orphans, which a waiting shell does.
    shell = ["bash", "-c", '"$@"; exit', "bash"]
    try:
        sys.exit(subprocess.call([*tied, *namespaces, *shell, sys.executable, "-B", *sys.argv]))
    except KeyboardInterrupt:
        sys.exit(130)
