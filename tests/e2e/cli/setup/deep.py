"""`braid doctor --deep`, on healthy clusters and on planted faults. The GPU here is a mock: its
kernels run on the CPU, and tests/e2e/cli/commands/shim.c takes its calls to the real library."""

import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

from lab import (
    A0,
    A1,
    BUILD,
    RSH,
    SCRATCH,
    braid,
    doctor,
    export,
    lab,
    main,
    nodes,
    plant,
    reach,
    root,
    run,
    same,
    states,
    wait_until,
)

PAIR = "pair --rate 400M"
RDMA = "--rdma --rate 400M"
SHIM = BUILD / "tests/e2e/cli/commands/libcli_shim.so"
HAS_KERNEL = (BUILD / "cli/product.fatbin").exists()


def deep(*expected, flags="", soak=1, **more):
    os.chdir(SCRATCH)
    return doctor(*expected, flags=f"--deep --soak {soak} {flags}", **more)


def check(report, name):
    return next(one for one in report["checks"] if one["check"] == name)


def seen(report, code):
    return " ".join(one["seen"] for one in report["findings"] if one["code"] == code)


def codes(report):
    return [one["code"] for one in report["findings"]]


def soaked(report):
    """Whether each path was sound, by the device at its first end."""
    return {one["from"]: one["sound"] for one in report["deep"]["soaks"]}


def give_gpu(node, **settings):
    export(
        node,
        BRAID_DEVICE="",
        LD_LIBRARY_PATH=f"{root(node)}/lib:{SHIM.parent}",
        BRAID_RUN_LIBRARY=SHIM,
        SHIM_BRAID=BUILD / "libnccl.so.2",
        **settings,
    )


def devices(node):
    report = json.loads(run(["braid", "lab", "report"]).stdout)
    return {one["name"]: one for one in report["nodes"][node]["devices"]}


def start_and_await_a_soak(soak):
    """Returns the command once data flows over the first path."""
    words = ["braid", "doctor", "--deep", "--json", "--soak", str(soak), *reach()]
    command = subprocess.Popen(
        words, cwd=SCRATCH, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    assert any("Soaking paths" in line for line in command.stderr)
    before = devices(0)[A0]["tx_bytes"]
    wait_until(lambda: devices(0)[A0]["tx_bytes"] > before + (1 << 20))
    return command


@lab(f"ring:4 {RDMA} --twin-arp")
def every_path_and_relay_of_a_healthy_ring_is_soaked_over_rdma():
    for node in nodes():  # The owner's choice for jobs, which is no fault of the hardware.
        export(node, BRAID_PACK="8bit")
    before = states()
    report = deep(advice=["arp node0"])
    same(states(), before)
    *paths, whole = report["deep"]["soaks"]
    same(len({end for one in paths for end in (one["from"], one["to"])}), 16)
    for one in report["deep"]["soaks"]:
        assert one["sound"] and one["small_laps"] >= 40 and one["bulk_laps"] >= 7, one
    # By the lab's own count, which knows nothing of what the doctor claims.
    for node in nodes():
        for half in (one for one in devices(node).values() if one["kind"] == "half"):
            assert half["rdma"]["tx_bytes"] > 2 * min(one["bytes"] for one in paths), half
    same(sum("a relay" in way for way in whole["ways"]), 4)
    assert all(one["write_8_us"] and one["write_8192_us"] for one in report["measurements"])
    assert "2 pairs by relay, in host memory" in check(report, "full soak")["note"]
    rows = report["deep"]["collectives"]
    assert len(rows) == 6 and all(one["braid"]["time_us"] for one in rows), rows


@lab(f"pair {RDMA} --stale 1.0.1=0.5")
def a_frequent_stale_read_fails_at_init_and_names_its_path():
    doctor("wrong-data node1", says="A long soak names the path")
    report = deep(f"wrong-data node1 {A1}")
    assert f"node0 {A1} and node1 {A1}" in seen(report, "wrong-data")
    assert "the test message" in seen(report, "wrong-data")
    same(soaked(report), {f"node0 {A0}": True, f"node0 {A1}": False})
    same(check(report, "collective")["outcome"], "skipped")


@lab(f"pair {RDMA} --stale 0=0.001")
def a_stale_read_that_init_misses_fails_the_soak_and_names_its_path():
    """Chance decides which check meets the first one, but a soak this long always meets one."""
    named = re.compile(r"from node1 (\S+) to node0 \1, in a message of .*, 64 bytes .* are stale")
    for _ in range(20):
        os.chdir(SCRATCH)
        report = json.loads(braid("doctor --deep --soak 3600 --json", status=1).stdout)
        same(codes(report), ["wrong-data"] * 2)
        same([one["interface"] for one in report["findings"]], [A0, A1])
        if named.search(seen(report, "wrong-data")):
            return
    raise AssertionError(f"no message was found stale: {report['findings']}")


@lab(PAIR)
def a_path_that_breaks_during_its_soak_is_a_fault_although_the_data_is_right():
    command = start_and_await_a_soak(5)
    run(["braid", "lab", "cut", "0.0.0"])
    time.sleep(2)
    run(["braid", "lab", "mend", "0.0.0"])
    report = json.loads(command.communicate()[0])
    same((codes(report), report["findings"][0]["interface"]), (["path-fails"], A0))
    same((command.returncode, soaked(report)), (1, {f"node0 {A0}": False, f"node0 {A1}": True}))


@lab(PAIR)
def a_rank_that_cannot_start_fails_each_path_with_its_own_words():
    export(0, BRAID_PACK="tightly")
    report = deep(f"soak-fails node0 {A0}", f"soak-fails node0 {A1}")
    assert "BRAID_PACK" in seen(report, "soak-fails")


@lab(PAIR)
def an_interrupt_leaves_no_rank_and_a_running_job_is_no_pass():
    def ranks():
        return run(["pgrep", "-f", "doctor-rank soak"], status=None).stdout

    command = start_and_await_a_soak(600)
    same(codes(deep("job-running None")), ["job-running"])
    assert ranks()
    command.terminate()
    same((command.communicate()[0], command.returncode, ranks()), ("", -signal.SIGTERM, ""))


@lab(PAIR)
def gpus_are_timed_and_soaked_in_graphs_and_an_installed_nccl_is_timed():
    for node in nodes():
        give_gpu(node)
    plant(0, "/usr/lib/aarch64-linux-gnu/libnccl.so.2", SHIM.read_bytes())
    plant(1, "/usr/local/lib/libnccl.so.2", SHIM.read_bytes())
    # Braid, installed in NCCL's place, comes first and is passed over.
    (root(1) / "lib").mkdir()
    (root(1) / "lib/libnccl.so.2").symlink_to(BUILD / "libnccl.so.2")
    export(1, MOCK_WATCHDOG=1, HOME=root(1))
    export(0, HOME=root(0))
    os.chdir(SCRATCH)
    out = braid("doctor --deep --soak 1").stdout
    product = r"[\d.]+" if HAS_KERNEL else "-"
    for pattern in (
        rf"node0 Mock GPU +{product} +[\d.]+ +no\n",
        rf"node1 Mock GPU +{product} +[\d.]+ +yes\n",
        r"advice \[gpu-watchdog\] node1\n",
        r"path soak +2 of 2 .* from kernel to kernel, eager and in graphs\n",
        r"ok +NCCL +NCCL 2\.27\.5",
        r"all_reduce in a graph +8 KiB( +[\d.e-]+){4}\n",
    ):
        assert re.search(pattern, out), f"no {pattern} in:\n{out}"
    same(codes(json.loads(Path(out.split()[-1]).read_text())), ["gpu-watchdog"])


@lab("switch:3 --rate 400M")
def a_slow_gpu_and_a_graph_that_replays_nothing_are_named():
    give_gpu(0, MOCK_GRAPHS_RUN_ONCE=1)
    give_gpu(1, MOCK_GRAPHS_RUN_ONCE=1, MOCK_MILLISECONDS=100)
    give_gpu(2, MOCK_SPOILS="product" if HAS_KERNEL else "copy")
    faults = "gpu-slow node1", "gpu-fails node2", f"wrong-data node0 {A0}", f"wrong-data node0 {A1}"
    report = deep(*faults)
    assert "in a graph" in seen(report, "wrong-data")
    assert ("row 2000, column 1000" if HAS_KERNEL else "copy") in seen(report, "gpu-fails")


@lab("pair")
def a_gpu_whose_copy_is_wrong_is_named():
    give_gpu(0, MOCK_SPOILS="copy")
    assert "copy is wrong" in seen(deep("gpu-fails node0", hosts="node0"), "gpu-fails")


@lab(PAIR)
def an_nccl_that_hangs_is_a_note_and_a_node_with_no_gpu_is_named():
    give_gpu(0)
    # Opening a pipe that nobody writes takes for ever, and no CPU.
    os.mkfifo(SCRATCH / "libnccl.so.2")
    export(1, NCCL_SHM_DISABLE="never")
    report = deep(flags=f"--nccl {SCRATCH}/libnccl.so.2", advice=["library-warning node1"])
    same(codes(report), ["library-warning", "nccl-fails"])
    assert "no progress for 30 s" in seen(report, "nccl-fails")
    same([one["in_host_memory"] for one in report["deep"]["soaks"]], [["node1"]] * 3)
    assert "but in host memory on node1" in check(report, "path soak")["note"]


@lab(PAIR)
def the_report_has_no_secret():
    braid("up --yes --no-persist")
    secrets = [next(root(0).rglob("cluster.key")).read_text().split()[1]]

    def secret(name):
        secrets.append(f"s3cret-{name}")
        return secrets[-1]

    wifi = {"access-points": {secret("ssid"): {"password": secret("wifi")}}}
    os.environ["HF_TOKEN"] = secret("token")
    for node in nodes():
        home = root(node) / "home"
        plant(node, "/etc/netplan/wifi.yaml", json.dumps({"network": {"wifis": {"wlP9s9": wifi}}}))
        plant(node, "/bin/netplan", "#!/bin/sh\n", 0o755)
        plant(node, "/home/.ssh/id_ed25519", secret("ssh-key"), 0o600)
        plant(node, "/home/.nccl.conf", f"NCCL_TOKEN={secret('conf')}\n")
        plant(node, "/etc/environment", f"HF_TOKEN={secret('environment')}\n")
        proxy = f"http://me:{secret('proxy')}@proxy"
        export(node, HOME=home, https_proxy=proxy, BRAID_TOKEN=secret("setting"))
    # A library that fails to load, and an --rsh that fails for one node, each print a secret.
    for node in nodes():
        export(node, LD_PRELOAD=f"/{secret('stderr')}.so")
    rsh = SCRATCH / "wrapper"
    rsh.write_text(
        '#!/bin/sh\ncase $2 in *node9) echo "$1 $2: Connection refused" >&2; exit 1; esac\n'
        f'shift; exec {RSH} "$@"\n'
    )
    rsh.chmod(0o755)
    hosts = f"node0,node1,me/{secret('host')}@node9"
    words = f"braid doctor --deep --soak 1 --json --nccl /none/libnccl.so.2 --hosts {hosts} --rsh"
    login = f"{rsh} --password={secret('rsh')}"
    done = run([*words.split(), login], status=1, says="s3cret-rsh", cwd=SCRATCH)
    text = (SCRATCH / json.loads(done.stdout)["report"]).read_text()
    same([one for one in secrets if one in text], [])
    report = json.loads(text)
    same(report["nodes"][0]["setup"]["manager"], "netplan")
    assert seen(report, "unreachable") and "cannot load" in seen(report, "nccl-fails")
    assert report["logs"] and check(report, "full soak")["outcome"] == "ok"


@lab("pair")
def no_file_of_the_user_is_replaced():
    os.chdir(SCRATCH)
    notes = Path("notes.json")
    notes.write_text('{"mine": true}')
    for flags in "--deep", "--passive":
        braid(f"doctor {flags} --report notes.json", status=2, says="not an earlier report")
    braid("doctor --deep --report none/report.json", status=1, says="cannot write")
    for _ in range(2):
        braid("doctor --passive --report own.json")
    now = time.time()
    taken = [
        Path(time.strftime("braid-report-%Y%m%d-%H%M%S.json", time.localtime(now + second)))
        for second in range(300)
    ]
    for path in taken:
        path.write_text("mine")
    assert deep(hosts="node0")["report"].endswith("-2.json")
    same({path.read_text() for path in [notes, *taken]}, {"mine", '{"mine": true}'})


@lab("pair")
def wrong_usage_is_refused():
    for flags, says in (
        ("--deep --passive", "cannot go with"),
        ("--soak 5", "need --deep"),
        ("--deep --soak 0", "--soak"),
        ("--deep --soak 86401", "--soak"),
        ("--deep --nccl libnccl.so.2", "full path"),
    ):
        braid(f"doctor {flags}", status=2, says=says)


main()
