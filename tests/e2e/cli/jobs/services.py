"""Detached jobs and services in the lab. tests/nodes/services.py has systemd and Docker."""

import json
import os
import signal
import urllib.request
from pathlib import Path

from user import BRAID, HERE, PYTHON, Case, main_in_lab, on, processes, wait_until

ENGINE = [*PYTHON, HERE / "engine.py", "8000"]
PAIR = on("node0", "node1")
KEY = "sesame-0123456789"


def pid_of(name):
    (pid,) = [
        pid
        for pid in processes(HERE / "engine.py")
        if Path(f"/proc/{pid}/comm").read_text() == f"{name}\n"
    ]
    return pid


def ask(timeout=60):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open("http://127.0.0.1:8000/", b"", timeout) as answer:
        return int(answer.read())


class Jobs(Case):
    def tearDown(self):
        self.braid("stop", "--all", *PAIR)
        wait_until(lambda: not processes("7002") + processes("run-keeper") + processes("node"))

    def on_node1(self, *words, **more):
        return self.braid("lab", "exec", "node1", BRAID, *words, **more)

    def job(self, name):
        (job,) = self.report("status", "--json", name)["jobs"]
        return job

    def recovered(self, restarts):
        """The failure that led to that restart."""

        def look():
            job = self.job("llm")
            return (job["restarts"], job["state"]) == (restarts, "ready") and job

        job = wait_until(look)
        self.assertEqual(ask(), 3)
        self.assertEqual(len(processes("7002")), 2)
        return job["failure"]["node"], job["failure"]["why"]


class Services(Jobs):
    def serve(self, *flags):
        words = ["run", *PAIR, "--service", "--name", "llm", "--ready", "8000/health", *flags]
        self.assertEqual(self.braid(*words, "--", *ENGINE).stdout, "llm\n")
        self.assertEqual(ask(), 3)

    def test_a_worker_that_exits_with_0_restarts_every_rank_and_any_node_can_tell(self):
        self.serve("-e", f"API_KEY={KEY}")
        os.kill(pid_of("worker-1"), signal.SIGKILL)
        self.assertEqual(self.recovered(1), ("node1", "rank 1 on node1 exited with status 0"))
        (job,) = json.loads(self.on_node1("status", "--json", "llm").stdout)["jobs"]
        self.assertEqual((job["head"], job["nodes"]), ("node0", ["node0", "node1"]))
        log = self.on_node1("logs", "llm").stdout
        self.assertEqual(log.count(f"[1] rank 1 has the key {'*' * len(KEY)}\n"), 2)
        self.assertIn("node1 went first; starting again in 1 s", log)
        self.on_node1("stop", "llm", says="llm has stopped")
        self.assertEqual(processes("7002") + processes(HERE / "engine.py"), [])
        state = Path(os.environ["BRAID_STATE_DIR"])
        files = [path for path in state.rglob("*") if path.is_file()]
        self.assertEqual([path for path in files if KEY in path.read_text()], [])

    def test_a_stuck_collective_is_blamed_on_the_node_that_never_came(self):
        self.serve("--stuck", "2")
        (self.folder / "hang-1").touch()
        self.assertRaises(OSError, ask)
        node, why = self.recovered(1)
        self.assertEqual(node, "node1")
        self.assertIn("node1 hangs: node0 has been in AllReduce", why)

    def test_a_failed_communicator_restarts_ranks_that_all_live_on(self):
        self.serve()
        worker = pid_of("worker-1")
        parent = Path(f"/proc/{worker}/stat").read_text().split()[3]
        os.kill(int(parent), signal.SIGSTOP)
        os.kill(worker, signal.SIGKILL)
        self.assertRaises(OSError, ask)
        node, why = self.recovered(1)
        self.assertEqual((node, why.split(":")[0]), ("node1", "a communicator failed on node0"))

    def test_ranks_that_make_calls_do_not_excuse_a_closed_port(self):
        self.serve("--stuck", "1")
        (self.folder / "close").touch()
        self.assertRegex(self.recovered(1)[1], "node0 has answered no request.*refused")

    def test_a_mistyped_check_is_named(self):
        words = ["run", *on("node0"), "--service", "--name", "typo", "--ready", "8000/helth"]
        server = "import http.server as h, socket; socket.getfqdn = str; h.HTTPServer({}, {})"
        server = server.format(("127.0.0.1", 8000), "h.SimpleHTTPRequestHandler")
        job = self.start(*words, "--", *PYTHON, "-c", f"{server}.serve_forever()")
        wait_until(lambda: "status 404 for /helth" in self.start("logs", "typo").communicate()[0])
        (self.folder / "helth").touch()
        self.finish(job, says="is not ready until")

    def test_a_stop_reaches_a_head_that_was_down(self):
        self.braid("run", *PAIR, "--service", "--name", "idle", "sleep", "7002")
        for pid in processes("run-keeper"):
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not processes("7002") + processes("node"))
        self.on_node1("stop", "idle", *on("node0", rsh="false"), status=1, says="not start again")
        self.braid("run-keeper", "idle")  # as systemd does at boot
        job = self.job("idle")
        self.assertEqual((job["state"], job["restarts"]), ("stopped", 0))

    def test_one_that_was_never_ready_ends_with_the_cause(self):
        words = ["run", *PAIR, "--service", "--name", "typo", "--ready", "8000"]
        program = ["sh", "-c", "[ $RANK = 0 ] && sleep 7002; echo no such flag; exit 3"]
        done = self.braid(*words, *program, status=3, says="rank 1 on node1 exited with status 3")
        self.assertIn("[1] no such flag", done.stderr)
        self.assertEqual(self.job("typo")["exit"], 3)


class Detached(Jobs):
    def test_a_missing_program_is_an_error(self):
        done = self.braid("run", *PAIR, "--detach", "absent", status=127, says="cannot run absent")
        self.assertNotIn("started", done.stderr)

    def test_a_job_ends_before_its_node_runs_out_of_memory(self):
        meminfo = Path(os.environ["BRAID_ROOT"], "proc/meminfo")
        meminfo.parent.mkdir(exist_ok=True)
        meminfo.write_text("MemAvailable: 4194304 kB\n")
        self.addCleanup(meminfo.unlink)
        program = f"trap '' TERM; echo 'MemAvailable: 524288 kB' >{meminfo}; sleep 7002"
        words = ["run", *on("node0"), "--memory-floor", "1G", "sh", "-c", program]
        self.braid(*words, status=1, says="node0: only 512 MiB of memory is available")

    def test_a_log_is_bounded_and_keeps_its_end(self):
        program = "for i in range(20000): print(i, 'x' * 1000)"
        self.braid("run", "-n", "1", "--detach", "--name", "loud", *PYTHON, "-c", program)
        wait_until(lambda: not self.job("loud")["running"])
        numbers = [int(line.split()[1]) for line in self.braid("logs", "loud").stdout.splitlines()]
        self.assertEqual(numbers, list(range(numbers[0], 20000)))
        self.assertTrue(8000 < len(numbers) < 17000, len(numbers))

    def test_a_job_in_the_foreground_is_listed_and_stopped_from_another_node(self):
        job = self.start("run", *PAIR, "--name", "front", "sh", "-c", "echo; exec sleep 7002")
        job.stdout.readline()
        self.assertIn("it is run from node0", self.on_node1("status", "front").stdout)
        self.on_node1("stop", "front", says="front has stopped")
        self.finish(job, 1, "node1")

    def test_stopping_a_detached_job_spares_one_of_its_name_in_the_foreground(self):
        self.braid("run", *PAIR, "--detach", "sleep", "7002")
        job = self.start("run", *PAIR, "sleep", "7003")
        wait_until(lambda: len(self.report("status", "--json", "sleep")["jobs"]) == 2)
        self.braid("stop", says="sleep has stopped")
        self.assertEqual(processes("7002"), [])
        job.terminate()
        self.assertEqual(self.finish(job, -signal.SIGTERM).stderr, "")

    def test_a_head_that_cannot_log_in_leaves_the_job_to_this_machine(self):
        rsh = self.script("rsh", '[ $BRAID_LAB_NODE = 0 ] && exec braid lab exec "$@"; exit 255')
        words = ["run", *on("node1", "node0", rsh=str(rsh)), "--name", "tied"]
        self.braid(*words, "--service", "true", status=1, says="node1 cannot log in to node0")
        program = ["sh", "-c", "echo up; exec sleep 7002"]
        self.braid(*words, "--detach", *program, says="needs this machine to stay up")
        wait_until(lambda: "[1] up\n" in self.braid("logs", "tied").stdout)

    def test_what_release_0_1_0_kept_of_a_job_is_still_read(self):
        (job := Path(os.environ["BRAID_STATE_DIR"], "jobs/old")).mkdir(parents=True)
        for name, text in (("lock", ""), ("log", "[0] hello\n"), ("status", "5\n")):
            (job / name).write_text(text)
        self.assertEqual(self.braid("logs", "old").stdout, "[0] hello\n")
        self.assertEqual(self.job("old")["exit"], 5)


class Manners(Case):
    def test_a_progress_bar_is_seen_before_its_line_ends(self):
        program = r"printf '\r10%%'; until [ -e seen ]; do sleep 0.01; done; printf '\r99%%\n'"
        job = self.start("run", "-n", "1", "sh", "-c", program)
        self.assertEqual(job.stdout.buffer.read(8), b"\r[0] 10%")
        (self.folder / "seen").touch()
        self.assertEqual(job.stdout.buffer.read(), b"\r[0] 99%\n")

    def test_a_node_that_lacks_the_working_folder_is_named(self):
        line = f"cd /; mount -t tmpfs none {self.folder}; $2"
        rsh = self.script("rsh", f'exec braid lab exec "$1" "{line}"')
        (work := self.folder / "work").mkdir()
        words = ["-C", work, BRAID, "run", *on("node1", rsh=str(rsh)), "true"]
        says = f"node1 has no folder {work}, so its ranks start in /"
        self.braid(*words, program="env", says=says)

    def test_the_places_of_modules_and_models_are_passed_on(self):
        rsh = self.script("rsh", 'exec env -u HF_HOME -u PYTHONPATH braid lab exec "$@"')
        words = ["run", *on("node1", rsh=str(rsh)), "sh", "-c", "echo $HF_HOME $PYTHONPATH"]
        self.assertEqual(
            self.braid(*words, HF_HOME="/hf", PYTHONPATH="/py").stdout, "[0] /hf /py\n"
        )

    def test_a_field_in_double_braces_is_not_filled(self):
        words = ["run", "-n", "1", "--fill", "echo", 'f"{{rank}}"', '{"a":{ranks}}', "{{other}}"]
        self.assertEqual(self.braid(*words).stdout, '[0] f"{rank}" {"a":1} {{other}}\n')

    def test_a_secret_is_in_no_command_line_or_unit(self):
        words = ["run", "-n", "1", "-e", f"HF_TOKEN={KEY}"]
        job = self.start(*words, "sh", "-c", "echo $HF_TOKEN; exec sleep 7003")
        self.assertEqual(job.stdout.readline(), f"[0] {KEY}\n")
        self.assertNotIn(KEY.encode(), Path(f"/proc/{job.pid}/cmdline").read_bytes())
        unit = self.braid(*words, "--print-unit", "true", says="put NAME=VALUE for HF_TOKEN").stdout
        self.assertNotIn(KEY, unit)
        job.terminate()
        self.finish(job, -signal.SIGTERM)

    def test_wrong_usage(self):
        for words, says in (
            (["--ready", "8000"], "--ready needs --service"),
            (["--service", "--ready", "http://a/b"], "a port and a path"),
            (["--service", "--at-boot", "--foreground"], "needs no --at-boot"),
        ):
            self.braid("run", "-n", "1", *words, "true", status=2, says=says)
        words = ["run", "-n", "1", "--service", "--at-boot", "true"]
        self.braid(*words, status=1, says="it has no systemd")


if __name__ == "__main__":
    main_in_lab("pair")
