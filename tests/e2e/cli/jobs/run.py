"""`braid run` gives each rank what it needs, and leaves nothing running."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

from user import (
    BRAID,
    BUILD,
    LIBRARY,
    PYTHON,
    RANK,
    Case,
    main_in_lab,
    on,
    processes,
    wait_until,
)

NVML = BUILD / "tests/e2e/cli/jobs/nvml"
OTHER_NCCL = BUILD / "tests/e2e/cli/jobs/other_nccl/libnccl.so.2.19.3"
SHOW = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
# With a grandchild that has left its session and its parent.
LINGER = ["sh", "-c", "(setsid sleep 7001 &); echo ready; exec sleep 7001"]


class RunCase(Case):
    def shown(self, *flags, words=(), says="", **settings):
        done = self.braid("run", *flags, "--", *PYTHON, "-c", SHOW, *words, says=says, **settings)
        lines = [line.split(" ", 1) for line in sorted(done.stdout.splitlines())]
        self.assertEqual([label for label, _ in lines], [f"[{i}]" for i in range(len(lines))])
        return [json.loads(text) for _, text in lines]

    def settings(self, *flags, **more):
        return [settings for _, settings in self.shown(*flags, **more)]

    def linger(self, *flags, **settings):
        job = self.start("run", *on("node0", "node2"), *flags, "--", *LINGER, **settings)
        wait_until(lambda: len(processes("7001")) == 4)
        return job

    def assert_nothing_left(self):
        self.assertEqual(processes("7001") + processes("node") + processes("run-rank"), [])


class Ranks(RunCase):
    def test_the_librarys_folder_comes_first_once(self):
        for before, after in (
            (f"{BUILD}64", f"{BUILD}:{BUILD}64"),
            (f"{BUILD}:/other", f"{BUILD}:/other"),
        ):
            (settings,) = self.settings("-n", "1", LD_LIBRARY_PATH=before)
            self.assertEqual(settings["LD_LIBRARY_PATH"], after)

    def test_a_program_that_asks_for_nccl_gets_braid(self):
        for where in (on(), ["-n", "4"]):
            done = self.braid("run", *where, "--", *RANK, "1")
            self.assertEqual(sorted(done.stdout.splitlines()), [f"[{i}] sum 10" for i in range(4)])

    def test_each_rank_has_the_address_and_device_of_its_own_node(self):
        flags = [*on("node2", "node1:2"), "--network", "enP7s7"]
        found = self.settings(*flags, NCCL_DEBUG="WARN", NCCL_HOSTID="here")
        names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE NODE_RANK VLLM_HOST_IP UCX_NET_DEVICES"
        self.assertEqual(
            [" ".join(rank[name] for name in names.split()) for rank in found],
            [
                "0 3 0 1 0 192.168.0.12 enP7s7",
                "1 3 0 2 1 192.168.0.11 eno1",
                "2 3 1 2 1 192.168.0.11 eno1",
            ],
        )
        self.assertEqual(len({rank["MASTER_PORT"] for rank in found}), 1)
        for rank in found:
            self.assertEqual(rank["MASTER_ADDR"], "192.168.0.12")
            self.assertEqual(rank["GLOO_SOCKET_IFNAME"], rank["UCX_NET_DEVICES"])
            self.assertEqual(rank["VLLM_NCCL_SO_PATH"], LIBRARY.name)
            self.assertTrue(LIBRARY.samefile(rank["SGLANG_NCCL_SO_PATH"]))
            self.assertEqual((rank["NCCL_DEBUG"], rank.get("NCCL_HOSTID")), ("WARN", None))

    def test_arguments_and_values_arrive_as_typed(self):
        words = ["", "a b", "'\"\\", "$(touch made)", "*", "\n", "--", "-n", "{rank}", "\udcff"]
        words += ["x" * 100000] * 3
        chatty = self.script("rsh", 'printf "Welcome"; exec braid lab exec "$@"')
        flags = [*on("node1", "node3", rsh=str(chatty)), "-e", "A=$x '\n", "-e", "B"]
        for arguments, settings in self.shown(*flags, words=words, B="b=b"):
            self.assertEqual(arguments, words)
            self.assertEqual((settings["A"], settings["B"]), ("$x '\n", "b=b"))
        self.assertFalse((self.folder / "made").exists())

    def test_fields_are_filled_on_request_and_workers_get_more(self):
        flags = [*on("node1", "node2"), "--fill", "--worker-arg=--headless", "--master-port", "777"]
        flags += ["--network", "eno1"]
        found = self.shown(*flags, words=["{rank}/{nodes}", '{"a":{master}:{port}}', "{other}"])
        shared = ['{"a":192.168.0.11:777}', "{other}"]
        self.assertEqual(found[0][0], ["0/2", *shared])
        self.assertEqual(found[1][0], ["1/2", *shared, "--headless"])

    def test_lines_stay_whole_and_keep_their_stream(self):
        program = (
            "import os; r = os.environb[b'RANK']\n"
            "for _ in range(40): os.write(1, r * 70000); os.write(1, r + b'\\n')\n"
            "os.write(2, b'no end')"
        )
        done = self.braid("run", *on(), "--", *PYTHON, "-c", program)
        lines = [f"[{rank}] {str(rank) * 70001}" for rank in range(4) for _ in range(40)]
        self.assertTrue(sorted(done.stdout.splitlines()) == lines)
        self.assertEqual(sorted(done.stderr.splitlines()), [f"[{i}] no end" for i in range(4)])

    def test_a_library_whose_path_has_a_space_is_preloaded(self):
        (place := self.folder / "a b").mkdir()
        for file in (BRAID, LIBRARY):
            shutil.copy(file, place)
        done = self.braid("run", "-n", "1", "--", *RANK, "1", program=place / "braid")
        self.assertEqual((done.stdout, done.stderr), ("[0] sum 1\n", ""))


class Network(RunCase):
    def test_wifi_is_the_last_resort_and_is_said(self):
        self.cut("2.management")
        found = self.settings(*on("node0", "node2"), says="will use Wi-Fi (wlP9s9 on node0)")
        self.assertEqual(
            [rank["VLLM_HOST_IP"] for rank in found], ["192.168.50.10", "192.168.50.12"]
        )

    def test_a_cable_comes_before_the_lan_whose_other_hosts_could_call(self):
        found = self.settings(*on("node0", "node1"))
        self.assertEqual([rank["VLLM_HOST_IP"] for rank in found], ["10.100.0.1", "10.100.0.2"])
        self.assertEqual(self.settings(*on("node0", "node2"))[1]["VLLM_HOST_IP"], "192.168.0.12")

    def test_neighbours_fall_back_on_their_cable(self):
        self.cut("--silent", "1.management")
        found = self.settings(*on("node0", "node1"))
        self.assertEqual([rank["VLLM_HOST_IP"] for rank in found], ["10.100.0.1", "10.100.0.2"])

    def test_a_network_that_does_not_join_every_pair_is_refused(self):
        for device in ("enp1s0f0np0", "docker0"):
            self.braid("run", *on(), "--network", device, "true", status=1, says="does not reach")
        self.assertNotIn("MASTER_ADDR", self.settings(*on(), "--network", "none")[0])

    def test_nccl_gets_the_order_of_the_ring(self):
        hosts = on("node0", "node2", "node1", "node3")
        found = self.settings(*hosts, "--nccl", says="node0, node1, node2, node3")
        self.assertEqual([rank["BRAID_LAB_NODE"] for rank in found], ["0", "1", "2", "3"])
        for rank in found:
            self.assertEqual(rank["NCCL_ALGO"], "Ring")
            self.assertEqual(rank["NCCL_SOCKET_IFNAME"], "=" + rank["GLOO_SOCKET_IFNAME"])
            self.assertNotIn("LD_PRELOAD", rank)

    def test_nccl_gets_the_cable_of_a_pair_and_tcp_on_a_chain(self):
        pair = self.settings(*on("node0", "node1"), f"--nccl={OTHER_NCCL}")[0]
        self.assertEqual(pair["NCCL_SOCKET_IFNAME"], "=enp1s0f0np0")
        self.assertTrue(OTHER_NCCL.samefile(pair["LD_PRELOAD"]))
        self.assertFalse({"NCCL_ALGO", "NCCL_IB_SUBNET_AWARE_ROUTING"} & set(pair))
        chain = self.settings(*on("node0", "node1", "node2"), "--nccl", says="will use TCP")[0]
        self.assertEqual(chain["NCCL_IB_DISABLE"], "1")


class Endings(RunCase):
    def test_the_first_failure_ends_all_and_gives_the_status(self):
        wait = "[ $RANK = 1 ] || { trap 'exit 9' TERM; touch up; sleep 7001 & wait; }"
        wait += "; (setsid sleep 7001 &); until [ -e up ]; do sleep 0.01; done"
        for end, status, says in (("exit 7", 7, "status 7"), ("kill -SEGV $$", 139, "SIGSEGV")):
            words = ["run", *on("node0", "node2"), "sh", "-c", f"{wait}; {end}"]
            done = self.braid(*words, status=status, says=says)
            self.assertIn("rank 1 on node2", done.stderr)
            self.assert_nothing_left()

    def test_a_rank_that_ignores_sigterm_is_killed(self):
        job = self.start("run", "-n", "1", "sh", "-c", "trap '' TERM; echo ready; sleep 7001")
        job.stdout.readline()
        job.terminate()
        self.finish(job, -signal.SIGTERM)
        self.assert_nothing_left()

    def test_an_interrupt_ends_all(self):
        job = self.linger()
        job.send_signal(signal.SIGINT)
        self.finish(job, -signal.SIGINT)
        self.assert_nothing_left()

    def test_a_launcher_that_dies_or_falls_silent_ends_all(self):
        for number, timeout in ((signal.SIGKILL, 1000), (signal.SIGSTOP, 3)):
            job = self.linger(BRAID_TIMEOUT=timeout)
            job.send_signal(number)
            wait_until(lambda: not processes("7001") + processes("node"))
        job.send_signal(signal.SIGCONT)
        self.finish(job, 1, "lost node")

    def test_a_node_that_dies_or_falls_silent_ends_all(self):
        for number, timeout in ((signal.SIGKILL, 1000), (signal.SIGSTOP, 3)):
            job = self.linger(BRAID_TIMEOUT=timeout)
            agent = processes("node")[0]
            os.kill(agent, number)
            self.finish(job, 1, "lost node")
            if number == signal.SIGSTOP:
                os.kill(agent, signal.SIGCONT)
            wait_until(lambda: not processes("7001") + processes("node"))

    def test_a_reader_that_goes_away_ends_all(self):
        job = self.start("run", *on("node1"), "yes", "7001")
        job.stdout.readline()
        job.stdout.close()
        self.assertEqual(job.wait(), 128 + signal.SIGPIPE)
        self.assert_nothing_left()

    def test_what_cannot_start_is_named(self):
        self.braid("run", *on("node1"), "absent", status=127, says="cannot run absent")
        self.braid("run", *on("node0", "node9"), "touch", "made", status=1, says="node9")
        self.assertFalse((self.folder / "made").exists())

    def test_a_rank_on_another_nccl_is_an_error(self):
        load = f"import ctypes, time; ctypes.CDLL('{OTHER_NCCL}'); time.sleep(%d)"
        unloaded = ["env", "-u", "LD_PRELOAD", *PYTHON, "-c"]
        self.braid("run", "-n", "2", *unloaded, load % 7001, status=1, says=str(OTHER_NCCL))
        self.braid("run", "-n", "1", *PYTHON, "-c", load % 2, status=1, says="another NCCL")
        linked = (
            "import ctypes, time; ctypes.CDLL(None).prctl(15, b'NCCL Service'); time.sleep(7001)"
        )
        self.braid("run", "-n", "1", *PYTHON, "-c", linked, status=1, says="linked into")
        self.braid("run", "-n", "1", "--any-nccl", *unloaded, load % 1)

    def test_wrong_usage(self):
        for words, says in (
            (["-n", "2"], "name a program"),
            (["-n", "0", "true"], "-n"),
            (["-n", "2", *on(), "true"], "a:2,b:2"),
            (["-n", "2", "-v", "a:b", "true"], "need --docker"),
            (["-n", "2", "--name", "../x", "true"], "a job's name"),
            (["-n", "2", "--docker=--privileged", "true"], "no image's name"),
            (["true"], "no cluster is remembered"),
        ):
            self.braid("run", *words, status=2, says=says)


class LongJobs(RunCase):
    def test_a_detached_job_goes_on_until_it_is_stopped(self):
        self.assertEqual(self.finish(self.linger("--detach", "--name", "long")).stdout, "long\n")
        follower = self.start("logs", "-f", "long")
        lines = {follower.stdout.readline() for _ in range(2)}
        self.assertEqual(lines, {"[0] ready\n", "[1] ready\n"})
        again = ["run", "-n", "1", "--detach", "--name", "long", "true"]
        self.braid(*again, status=1, says="is running")
        self.braid("stop", says="long has stopped")
        self.assertEqual(processes("7001") + processes("run-rank"), [])
        self.finish(follower)  # which has an agent of its own
        self.assert_nothing_left()

    def test_a_detached_job_keeps_its_status_and_its_cause(self):
        self.braid("run", "-n", "1", "--detach", "--name", "brief", "sh", "-c", "exit 5")
        self.assertIn("exited with status 5", self.braid("logs", "-f").stdout)
        (job,) = [job for job in self.report("logs", "--json")["jobs"] if job["name"] == "brief"]
        self.assertEqual((job["running"], job["exit"]), (False, 5))
        self.braid("run", *on("node9"), "--detach", "true", status=1, says="node9")
        self.braid("logs", "absent", status=1, says="no job is called absent")

    def test_a_unit_holds_the_command_and_no_secret(self):
        words = ["--name", "llm", "-e", "TOKEN", "--", "echo", 'a "b"\\', "$x %h\n", ";"]
        unit = self.braid("run", "--print-unit", *on(), *words, TOKEN="hush").stdout
        self.assertIn(r'"TOKEN" "--" "echo" "a \"b\"\\" "$$x %%h\x0a" ";"', unit)
        for line in ("Restart=on-failure", "WantedBy=multi-user.target", "StartLimitIntervalSec=0"):
            self.assertIn(line, unit.splitlines())
        self.assertNotIn("hush", unit)
        self.assertNotIn("print-unit", unit)
        if not shutil.which("systemd-analyze"):
            self.skipTest("there is no systemd-analyze to read the unit")
        Path(path := self.folder / "braid-llm.service").write_text(unit)
        self.assertEqual(self.braid("verify", path, program="systemd-analyze").stderr, "")


class Env(Case):
    def test_a_shell_gets_the_library_once_and_keeps_its_own(self):
        line = 'eval "$(braid env)"; eval "$(braid env)"; echo $LD_PRELOAD $GLOO_SOCKET_IFNAME'
        done = self.braid("-uc", line, program="sh", LD_PRELOAD="libm.so.6")
        self.assertEqual(done.stdout, f"{LIBRARY.resolve()}:libm.so.6 enP7s7\n")

    def test_the_forms_agree(self):
        settings = self.report("env", "--json", "--network", "enp1s0f0np0")
        self.assertEqual(settings["VLLM_HOST_IP"], "10.100.0.1")
        lines = self.braid("env", "--env-file", "--network", "enp1s0f0np0").stdout.splitlines()
        self.assertEqual(dict(line.split("=", 1) for line in lines), settings)
        flags = subprocess.check_output([BRAID, "env", "--docker"], text=True).split()
        self.assertIn(f"{LIBRARY.resolve()}:/opt/braid/lib/libnccl.so.2:ro", flags)
        self.assertIn("LD_PRELOAD=/opt/braid/lib/libnccl.so.2", flags)
        self.braid("env", "--network", "absent", status=1, says="no device absent")


class Agent(RunCase):
    def ask(self, request, before=b"", end=b"\n"):
        """Returns the agent's reply, or None, and what it said."""
        payload = json.dumps(request).encode()
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen([BRAID, "node"], **pipes) as agent:
            agent.stdin.write(before + b"\x1ebraidQ%08x%08x" % (0, len(payload)) + payload + end)
            agent.stdin.flush()
            line = agent.stdout.readline()
            said = agent.communicate()[1].decode()
        return json.loads(line[line.index(b"{") :]) if line else None, said

    def test_what_precedes_a_frame_is_skipped(self):
        reply, _ = self.ask({"do": "sample"}, before=b"a password {that sudo did not read}\n")
        self.assertIn("enP7s7", [device["device"] for device in reply["devices"]])

    def test_a_frame_that_a_terminal_has_changed_is_refused(self):
        reply, said = self.ask({"do": "sample"}, end=b"\r\n")
        self.assertIsNone(reply)
        self.assertIn("must not use a terminal", said)

    def test_a_bad_request_is_answered_with_the_field(self):
        dial = {"do": "dial", "milliseconds": 1}
        for request, says in (
            ({"do": "job-open"}, "folder is missing"),
            (dial | {"targets": [{"to": "127.0.0.1", "tcp": "1"}]}, "targets[0].tcp is not"),
            ({"do": "dance"}, "no such request"),
        ):
            self.assertIn(says, self.ask(request)[0]["error"])

    def test_samples_leave_nothing_in_memory(self):
        request = b'\x1ebraidQ%08x%08x{"do":"sample"}\n' % (0, 15)
        gpus = os.environ | {"LD_LIBRARY_PATH": str(NVML), "GPUS": "16"}
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        kibibytes = []
        with subprocess.Popen([BRAID, "node"], env=gpus, **pipes) as agent:
            for count in (20, 400):
                for _ in range(count):
                    agent.stdin.write(request)
                    agent.stdin.flush()
                    self.assertEqual(agent.stdout.readline().count(b'"celsius":71'), 16)
                status = Path(f"/proc/{agent.pid}/status").read_text()
                kibibytes.append(int(status.partition("VmData:")[2].split()[0]))
        self.assertLess(kibibytes[1] - kibibytes[0], 300)

    def test_the_probes_port_is_closed_before_the_ranks_start(self):
        bind = "import socket; socket.create_server(('127.0.0.1', 29411))"
        hosts = on("node0", "node1")
        self.braid("run", *hosts, "--", *PYTHON, "-c", bind, BRAID_PORTS="29411-29411")


if __name__ == "__main__":
    main_in_lab("ring:4", "--mixed-names", "--decoys=wifi,docker")
