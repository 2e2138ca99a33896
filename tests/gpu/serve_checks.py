"""vLLM by `braid serve`, with no container, on an emulated pair over RDMA, through a killed worker.

Run it without MPS, under which a rank that is killed breaks every other. The time is printed, and
not judged.
"""

import argparse
import http.client
import json
import os
import signal
import site
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench"))

import serving_models
from serving_server import FLAGS, SETTINGS, say

NODES = ["--hosts", "node0,node1", "--rsh", "braid lab exec"]
NAME = "checked"
# The ranks share one GPU, so each takes a tenth of it and no profile sizes its cache.
ARGUMENTS = [flag for flag in FLAGS if not flag.startswith(("--host", "--port", "--gpu-memory"))]
ARGUMENTS += ["--gpu-memory-utilization=0.1", "--kv-cache-memory-bytes=500000000"]
QUESTION = {
    "model": NAME,
    "prompt": "t5 t6 t7",
    "max_tokens": 16,
    "temperature": 0,
    "ignore_eos": True,
}


def require(condition, complaint):
    if not condition:
        sys.exit(f"FAILED: {complaint}")


def braid(*words):
    return subprocess.run(
        ["braid", *words], stdout=subprocess.PIPE, text=True, timeout=60, check=False
    ).stdout


def ask(url, key=None):
    """The status, and the text of an answer."""
    headers = {"Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    request = urllib.request.Request(url, json.dumps(QUESTION).encode(), headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(request, timeout=60) as response:
            return response.status, json.load(response)["choices"][0]["text"]
    except urllib.error.HTTPError as error:
        return error.code, None
    except (OSError, http.client.HTTPException):
        return None, None


def workers_on(node):
    """The processes there in which the library has started its threads."""
    network, found = braid("lab", "exec", node, "readlink /proc/self/ns/net").strip(), set()
    for thread in Path("/proc").glob("[0-9]*/task/*/comm"):
        process = thread.parents[2]
        with suppress(OSError):
            is_rank = thread.read_text().startswith("braid-")
            is_command = (process / "exe").resolve().name == "braid"
            if is_rank and not is_command and os.readlink(process / "ns/net") == network:
                found.add(int(process.name))
    return found


def serve(options):
    command = ["braid", "serve", options.model, "--no-container", "--lan", "--json", *NODES]
    command += ["--network", "enP7s7"]  # As in the other checks of vLLM.
    command += ["--name", NAME, *(f"-e{name}={text}" for name, text in SETTINGS.items())]
    command += ["--", *ARGUMENTS, f"--served-model-name={NAME}"]
    with (options.logs / "serve.log").open("w") as log:
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=log, timeout=options.patience, check=False
        )
    said = (options.logs / "serve.log").read_text(errors="replace")
    require(done.returncode == 0, f"braid serve gave {done.returncode}:\n{said[-6000:]}")
    return json.loads(done.stdout)


def check(options):
    began = time.monotonic()
    report = serve(options)
    say(f"{report['url']} answers after {time.monotonic() - began:.1f} s")
    require(report["tensor"] == 2, f"it is not tensor parallel: {report['reason']}")
    url, key = f"{report['url']}/completions", Path(report["key_file"]).read_text().strip()
    status, before = ask(url, key)
    require(status == 200 and before, f"the first request got {status}, and {before!r}")

    earlier = {node: workers_on(node) for node in ("node0", "node1")}
    require(all(earlier.values()), f"these use the library: {earlier}")
    killed = time.monotonic()
    os.kill(max(earlier["node1"]), signal.SIGKILL)
    while ask(url, key)[0] != 200:
        require(time.monotonic() < killed + options.patience, "no answer came after the kill")
        time.sleep(0.2)
    say(f"an answer {time.monotonic() - killed:.1f} s after a worker was killed")

    # In one batch with the service's own first request, the sums would be rounded differently.
    while (record := json.loads(braid("status", "--json", *NODES))["jobs"][0])["state"] != "ready":
        require(time.monotonic() < killed + 2 * options.patience, f"it is not ready: {record}")
    after = ask(url, key)
    say(f"restarts: {record['restarts']}; the cause: {record['failure']}")
    require(after[1] == before, f"the answer was {before!r}, and is now {after[1]!r}")
    require(record["restarts"] == 1, "it should have started again once")
    require(record["failure"]["node"] == "node1", "the cause should name node1")
    left = {pid for node, pids in earlier.items() for pid in pids & workers_on(node)}
    require(not left, f"these are left of the first start: {left}")
    for path in (url, url.replace("v1/completions", "invocations")):
        require(ask(path)[0] == 401, f"{path} does not ask for the key")
    require(key not in braid("logs", NAME, *NODES), "the key is in the log")


def in_lab(options):
    try:
        check(options)
    finally:
        (options.logs / "service.log").write_text(braid("logs", NAME, *NODES))
        braid("stop", NAME, *NODES)
    require(not workers_on("node0") | workers_on("node1"), "a worker has outlived `braid stop`")
    say("passed")


def main():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "braid/models")
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("build", type=Path, metavar="BUILD_DIR")
    add("--model", type=Path, metavar="DIR", help="in place of a small Llama of random weights")
    add("--logs", type=Path, metavar="DIR", help="for the service's output (a new folder)")
    add("--patience", type=int, default=240, metavar="N", help="seconds for a start (%(default)s)")
    options = parser.parse_args()
    if "BRAID_LAB_NODE" in os.environ:
        return in_lab(options)
    if not options.model:
        serving_models.provide([serving_models.SMALL], cache)
        options.model = serving_models.SMALL.folder(cache)
    logs = (options.logs or Path(tempfile.mkdtemp(prefix="braid-serve-"))).resolve()
    logs.mkdir(parents=True, exist_ok=True)
    say(f"the logs go to {logs}")
    lab = [options.build / "braid", "lab", "pair", "--rdma", "--twin-arp", "--ranks", "0", "--"]
    lab += [sys.executable, "-B", __file__, *sys.argv[1:], "--model", options.model, "--logs", logs]
    # The key and the service's files go to a home of this run's own.
    with tempfile.TemporaryDirectory() as home:
        settings = {"HOME": home, "CUDA_MPS_PIPE_DIRECTORY": "/nonexistent"}
        settings["PYTHONUSERBASE"] = site.getuserbase()
        return subprocess.run(lab, env=os.environ | settings, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
