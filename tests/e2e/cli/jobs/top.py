"""`braid top` tells what a job is doing, and a trace what it did."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

from user import BUILD, PATIENCE, RANK, Case, main_in_lab, on, wait_until

CALL = "AllReduce(count 1024, int32, sum)"
MOCKS = BUILD / "tests/e2e/cli/jobs"


class TopCase(Case):
    def view(self, *flags, **settings):
        process = self.start("top", "--json", "--stuck", "1", *flags, **settings)
        view = json.loads(process.communicate(timeout=PATIENCE)[0])
        self.assertEqual(process.returncode, view["degraded"])
        return view

    def check_metrics(self, text):
        for line in text.splitlines():
            self.assertRegex(
                line, r'^(# (HELP|TYPE) .+|braid_\w+(\{(\w+="[^"]*",?)+\})? [\d.e+-]+)$'
            )
        if shutil.which("promtool"):
            subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


class Jobs(TopCase):
    def setUp(self):
        super().setUp()
        self.job = self.start("run", *on(), "--name", "toy", "--", *RANK, "0", BRAID_TIMEOUT=600)
        self.addCleanup(self.job.wait)
        self.addCleanup(self.job.terminate)
        for _ in range(4):
            self.assertIn("sum 10", self.job.stdout.readline())

    def until(self, condition):
        def look():
            view = self.view(*on())
            comms = view["communicators"]
            return comms and len(comms[0]["ranks"]) == 4 and condition(view, comms[0]) and view

        return wait_until(look)

    def test_a_healthy_job_and_then_its_straggler(self):
        view = self.until(lambda v, c: not v["degraded"] and c["ranks"][0]["calls_per_second"])
        (comm,) = view["communicators"]
        self.assertEqual((comm["job"], comm["size"]), ("toy", 4))
        found = [(rank["rank"], rank["node"], rank["call"]) for rank in comm["ranks"]]
        self.assertEqual(found, [(i, f"node{i}", CALL) for i in range(4)])
        for node in view["nodes"]:
            self.assertEqual([half["port"] for half in node["halves"]], ["p0", "p1", "p0", "p1"])
            self.assertGreater(sum(half["tx_rate"] for half in node["halves"]), 0)

        (self.folder / "slow-2").touch()
        self.until(lambda view, comm: comm["straggler"] == 2)
        view = self.until(lambda view, comm: (comm["ranks"][0]["waiting"] or 0) > 0.5)
        # Rank 0 shares no cable with rank 2.
        ranks = view["communicators"][0]["ranks"]
        self.assertEqual([rank["waiting"] > rank["delay"] for rank in ranks], [1, 1, 0, 1])
        table = self.braid("top", "--once", *on(), LD_LIBRARY_PATH=MOCKS / "nvml").stdout
        self.assertRegex(
            table,
            r"healthy\n\* node2 is slow: its rank 2 of toy keeps the others waiting for \d+% of a "
            r"step\n  Its GPU: 42 W, 71 C. That of node0: 42 W, 71 C\n\n",
        )
        metrics = self.braid("top", "--prometheus", *on()).stdout
        self.check_metrics(metrics)
        self.assertRegex(metrics, r'braid_rank_calls_total\{Hostname="node3",braid_job="toy".*} \d')
        self.assertRegex(metrics, r'braid_rank_waiting_ratio\{Hostname="node3".*} 0\.\d')
        self.assertEqual(re.findall(r'braid_node_slow\{Hostname="(.*)"} 1', metrics), ["node2"])

    def test_a_stuck_job_shows_who_is_awaited(self):
        (self.folder / "late-2").touch()
        awaited = [[2], [2], [], [2]]
        view = self.until(lambda v, comm: [rank["waits_for"] for rank in comm["ranks"]] == awaited)
        self.assertRegex(view["problems"][0], r"toy: rank 0 on node0 has waited \d+ s for rank 2")

        pid = view["communicators"][0]["ranks"][2]["pid"]
        os.kill(pid, signal.SIGSTOP)
        self.until(lambda view, comm: comm["ranks"][2]["state"] == "frozen")
        table = self.braid("top", "--once", *on(), status=1).stdout
        self.assertRegex(table, rf"0  node0 .* waiting .*{re.escape(CALL)}  waits \d+ s for rank 2")

    def test_a_cut_half_is_a_failover_until_it_is_mended(self):
        self.braid("lab", "cut", "1.0.0")
        view = self.until(lambda view, comm: "node1: enp1s0f0np0 is out" in str(view["problems"]))
        self.braid("lab", "mend", "1.0.0")
        view = self.until(lambda view, comm: not view["degraded"])
        (half,) = [half for half in view["nodes"][1]["halves"] if half["device"] == "enp1s0f0np0"]
        self.assertGreaterEqual(half["failovers"], 1)

    def test_a_lossy_half_is_a_problem_with_its_figure(self):
        self.braid("lab", "lose", "1.0.0", "5%")
        self.addCleanup(self.braid, "lab", "lose", "1.0.0", "0")
        problem = "node1: a path through enp1s0f0np0 loses"
        view = self.until(lambda view, comm: problem in str(view["problems"]))
        (half,) = [half for half in view["nodes"][1]["halves"] if half["loss"]]
        self.assertEqual(half["device"], "enp1s0f0np0")
        self.assertTrue(0.01 < half["loss"] < 0.2, half)


class Nodes(TopCase):
    def test_a_failed_job_leaves_its_last_state(self):
        settings = {"WORLD_SIZE": 2, "BRAID_STATE_DIR": self.folder, "LD_LIBRARY_PATH": BUILD}
        settings |= {"PYTHONUNBUFFERED": 1, "program": RANK[0]}
        ranks = [self.start(*RANK[1:], "0", RANK=rank, **settings) for rank in (0, 1)]
        for rank in ranks:
            rank.stdout.readline()
        ranks[1].kill()
        self.finish(ranks[0], 3)
        state = (self.folder / "failures/rank-0.txt").read_text()
        self.assertIn(f"{CALL} needs rank 1", state)
        self.assertRegex(state, r"rank 0 of 2, \d+ calls")
        self.assertEqual(self.view()["communicators"], [])

    def test_gpus_are_shown_and_heat_is_a_problem(self):
        view = self.view(LD_LIBRARY_PATH=MOCKS / "nvml", THROTTLED=0x5)
        gpu = {"gpu": 0, "uuid": "GPU-1234", "celsius": 71, "watts": 42.5, "megahertz": None}
        self.assertEqual(view["nodes"][0]["gpus"], [gpu | {"throttled": ["power_cap"]}])
        self.assertFalse(view["degraded"])
        hot = {"LD_LIBRARY_PATH": MOCKS / "nvml", "THROTTLED": 0x40}
        self.assertIn("is throttled (thermal)", self.braid("top", "--once", status=1, **hot).stdout)

    def test_a_node_that_does_not_answer_is_a_problem(self):
        view = self.view(*on("node1", "node9"))
        self.assertEqual([bool(node["error"]) for node in view["nodes"]], [False, True])

    def test_rdma_traffic_and_errors_are_counted(self):
        sysfs = Path(os.environ["BRAID_ROOT"]) / "sys"
        self.addCleanup(shutil.rmtree, sysfs)
        device = sysfs / "class/infiniband/rocep1s0f0"
        (device / "device/net/enp1s0f0np0").mkdir(parents=True)
        port = device / "ports/1"
        (port / "counters").mkdir(parents=True)
        (port / "state").write_text("4: ACTIVE\n")
        (port / "counters/port_xmit_data").write_text(f"{10**12}\n")
        (port / "counters/symbol_error").write_text("3\n")
        (half,) = [half for half in self.view()["nodes"][0]["halves"] if half["rdma"]]
        self.assertEqual((half["tx_bytes"] // 10**12, half["errors"]), (4, 3))

    def test_metrics_are_served(self):
        self.start("top", "--listen", "9401", LD_LIBRARY_PATH=MOCKS / "nvml")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def scrape():
            try:
                return opener.open("http://127.0.0.1:9401/metrics", timeout=60).read().decode()
            except urllib.error.URLError:
                return None

        self.check_metrics(text := wait_until(scrape))
        self.assertIn('braid_gpu_power_watts{Hostname="node0",gpu="0",UUID="GPU-1234"} 42.5', text)
        with self.assertRaisesRegex(urllib.error.HTTPError, "404"):
            opener.open("http://127.0.0.1:9401/")

        # More than it has places for. One at a time, they would take minutes.
        for number in range(300):
            idle = socket.create_connection(("127.0.0.1", 9401), timeout=PATIENCE)
            self.addCleanup(idle.close)
            idle.sendall(b"GET /met" * (number % 2))
        self.assertIn("braid_degraded 0", scrape())
        idle.sendall(b"rics HTTP/1.1\r\n\r\n")
        self.assertIn(b"braid_degraded 0", idle.makefile("rb").read())


class Traces(Case):
    def test_a_trace_has_each_call_of_each_rank(self):
        self.braid("run", "-n", "2", "--", *RANK, "5", BRAID_TRACE=self.folder / "trace")
        traces = [json.loads(path.read_text()) for path in (self.folder / "trace").iterdir()]
        calls = [event for trace in traces for event in trace if event["name"] == CALL]
        self.assertEqual(sorted(call["args"]["rank"] for call in calls), [0] * 5 + [1] * 5)
        self.assertEqual({(call["ph"], call["args"]["bytes"]) for call in calls}, {("X", 4096)})

    def test_a_profiler_gets_a_range_for_each_call(self):
        if os.environ.get("HAS_CUDA") != "ON":
            self.skipTest("NVTX comes with the CUDA toolkit, and this build is without")
        profiler = MOCKS / "profiler/libdaily_profiler.so"
        done = self.braid("run", "-n", "1", "--", *RANK, "2", NVTX_INJECTION64_PATH=profiler)
        self.assertIn("[0] domain Braid\n", done.stderr)
        self.assertEqual(done.stderr.count(f"[0] push {CALL}\n[0] pop\n"), 2)


if __name__ == "__main__":
    main_in_lab("ring:4")
