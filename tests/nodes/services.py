"""Jobs and services with real systemd, sshd and Docker. The tests run in order."""

import time
from pathlib import Path

from rig import HOME, IMAGE, NETWORK_MANAGER, NETWORKD, Case, each, main, wait_until

ENGINE = Path(__file__).parents[1] / "e2e/cli/jobs/engine.py"
KEY = "sesame-0123456789"
ASK = "curl --silent --max-time 20 --data '' 127.0.0.1:8000"
SERVE = "--ready 8000/health -e BRAID_DEVICE=cpu"
IN_DOCKER = f"--docker {IMAGE} -v ~/app:/app -- python3 /app/engine.py 8000"


class Pair(Case):
    @classmethod
    def setUpClass(cls):
        cls.cluster = cls.boot_for_class(
            "pair", managers=[NETWORKD, NETWORK_MANAGER], docker_group=False
        )
        cls.head, cls.worker = cls.cluster.nodes
        # The user's systemd is older than the user's place in the group, as after `braid up`.
        cls.head.root("loginctl enable-linger me && systemctl start user@$(id -u me)")
        each(cls.cluster.nodes, lambda node: node.root("usermod -aG docker me"))
        each(cls.cluster.nodes, lambda node: node.load_image())
        each(cls.cluster.nodes, lambda node: node.write("app/engine.py", ENGINE))
        cls.worker.install_braid()
        cls.cluster.up()

    def job(self):
        (job,) = self.head.run("braid status --json llm").json()["jobs"]
        return job

    def recovers_from(self, fault):
        """Returns the node that went first, and why."""
        restarts = self.job()["restarts"]
        began = time.monotonic()
        fault()

        def look():
            job = self.job()
            return job["restarts"] > restarts and job["state"] == "ready" and job

        job = wait_until(look, lambda: self.head.run("braid logs llm"), 120, pause=0.5)
        print(f"ready after {time.monotonic() - began:.0f} s: {job['failure']['why']}", flush=True)
        self.assertEqual(job["restarts"], restarts + 1)
        self.assert_serves()
        return job["failure"]["node"], job["failure"]["why"]

    def assert_serves(self):
        self.assertEqual(self.head.run(ASK).stdout, "3")
        self.assert_ranks(1)

    def assert_ranks(self, count):
        for rank, node in enumerate(self.cluster.nodes):
            names = node.run("docker ps -a --filter label=braid.job=llm --format {{.Names}}")
            self.assertEqual(names.stdout.split(), [f"braid-llm-{rank}"] * count)
            self.assertEqual(int(node.run("pgrep -cxf 'sleep 7002'", status=None).stdout), count)


class Service(Pair):
    def test_01_it_outlives_the_laptop_that_started_it(self):
        laptop = self.cluster.laptop()
        flags = f"--hosts {self.cluster.hosts} --service --name llm --stuck 4 -e API_KEY={KEY}"
        laptop.run(f"braid run {flags} {SERVE} {IN_DOCKER}", says="started")
        laptop.run("braid logs llm", says=f"[1] rank 1 has the key {'*' * len(KEY)}")
        laptop.power_cut()
        self.assert_serves()
        self.head.run("systemctl --user is-active braid-llm")

    def test_02_no_other_user_can_read_its_key(self):
        self.head.root(f"! grep -s {KEY[:-1]}[9] /proc/[0-9]*/cmdline")
        search = f"grep -rls --devices=skip {KEY} /home /var/log /run /tmp /dev/shm"
        self.assertEqual(self.head.root(f"runuser -u nobody -- {search}", status=None).stdout, "")
        self.head.run("stat -c %a .local/state/braid/jobs/llm/spec.json", says="600")
        self.assertNotIn(
            KEY, self.head.root(f"journalctl; cat {HOME}/.config/systemd/user/braid*").stdout
        )

    def test_03_it_outlives_the_lan_and_so_does_a_job_in_the_foreground(self):
        ticks = "echo up; until [ -e done ]; do sleep 0.1; done; echo over"
        front = self.head.start(["braid", "run", "sh", "-c", ticks])
        front.expect(r"\[1\] up")
        self.cluster.cut_lan(carrier=False)
        self.addCleanup(self.cluster.mend_lan)
        until = time.monotonic() + 40
        # The outage is long, so the faults that need no LAN are tried during it.
        self.blames_a_killed_container()
        self.blames_a_paused_container()
        self.ends_before_the_memory_does()
        time.sleep(max(until - time.monotonic(), 0))
        self.assertEqual(self.job()["restarts"], 3)
        self.assert_serves()
        each(self.cluster.nodes, lambda node: node.write("done", ""))
        front.finish(says="[1] over")

    def blames_a_killed_container(self):
        failure = self.recovers_from(lambda: self.worker.run("docker kill braid-llm-1"))
        self.assertEqual(failure, ("spark2", "rank 1 on spark2 was killed by SIGKILL"))

    def blames_a_paused_container(self):
        node, why = self.recovers_from(lambda: self.worker.run("docker pause braid-llm-1"))
        self.assertEqual((node, why.split(":")[0]), ("spark2", "spark2 hangs"))

    def ends_before_the_memory_does(self):
        def run_low():
            self.worker.write("/run/low", "MemAvailable: 524288 kB\n")
            self.worker.root("mount --bind /run/low /proc/meminfo")
            wait_until(lambda: self.job()["state"] == "restarting")
            self.worker.root("umount --lazy /proc/meminfo")

        node, why = self.recovers_from(run_low)
        self.assertEqual(node, "spark2")
        self.assertIn("only 512 MiB of memory is available", why)

    def test_04_it_outlives_a_pulled_cable(self):
        for node in self.cluster.nodes:
            node.wait_for_boot()
        before = self.job()["restarts"]
        far = self.cluster.pull((self.head, 0))
        self.addCleanup(self.cluster.cable, (self.head, 0), far)
        self.assert_serves()
        self.assertEqual(self.job()["restarts"], before)

    def test_05_it_comes_back_after_its_heads_power_cut(self):
        def cut_power():
            self.head.power_cut()
            self.head.boot()

        self.assertEqual(self.recovers_from(cut_power)[0], "spark1")

    def test_06_a_worker_that_no_node_reaches_is_lost_and_awaited(self):
        def cut_power():
            self.worker.power_cut()
            wait_until(lambda: self.job()["state"] == "restarting", pause=1)
            self.worker.boot()

        node, why = self.recovers_from(cut_power)
        self.assertEqual(node, "spark2")
        self.assertIn("no other node reaches it", why)

    def test_07_a_worker_stops_it_for_good(self):
        self.worker.run("braid stop llm", says="llm has stopped")
        self.assert_ranks(0)
        self.assertEqual(self.head.run("find .config/systemd -name 'braid*'").stdout, "")

    def test_08_a_missing_folder_is_made_as_the_users(self):
        self.head.run(f"braid run --docker {IMAGE} -v ~/.cache/hf/hub:/hf true")
        self.assertEqual(self.worker.run("stat -c %U .cache/hf .cache/hf/hub").stdout, "me\nme\n")
        self.head.run(f"braid run --docker {IMAGE} -v /hf:/hf true", status=1, says="sudo install")
        self.assertFalse(self.worker.exists("/hf"))

    def test_09_only_those_for_boot_outlive_the_whole_cluster(self):
        self.head.run("braid run --service --name brief sleep 7003")
        self.head.run("braid run --service --name lasting --at-boot sleep 7004")
        unit = self.head.run("braid run --print-unit --name own sleep 7005").stdout
        self.head.write("/etc/systemd/system/braid-own.service", unit)
        self.head.root("systemctl enable braid-own")
        self.cluster.reboot()

        def states():
            jobs = self.worker.run("braid status --json").json()["jobs"]
            return {job["name"]: job["state"] for job in jobs}

        expected = {"brief": "stopped", "lasting": "ready", "llm": "stopped", "own": "ready"}
        wait_until(lambda: states() == expected, states)
        self.worker.run("braid stop --all", says="own has stopped")
        self.head.root("systemctl is-active braid-own", status=3, says="inactive")
        each(self.cluster.nodes, lambda node: node.run("pgrep -xf 'sleep 700.'", status=1))

    def test_10_a_user_outside_the_docker_group_is_told_so(self):
        self.worker.root("gpasswd --delete me docker")
        done = self.head.run(f"braid run --docker {IMAGE} true", status=1, says="usermod -aG")
        self.assertNotIn("cp --image", done.stderr)


if __name__ == "__main__":
    main()
