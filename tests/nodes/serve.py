"""From a fresh pair to an answer in two commands, and back to an answer after each fault.

The engine and the hub are the tests' own. Each recovery's time is printed, and none is judged.
"""

import json
import sys
import time
from pathlib import Path

from rig import IMAGE, REGISTRY, Case, main, wait_until

SUPPORT = Path(__file__).resolve().parents[1] / "support"
sys.path.append(str(SUPPORT))
from hub import answer_of  # noqa: E402

ENGINE = f"{REGISTRY}/engine:1"
STUCK_SECONDS = 10
WORKER = "pgrep --newest --full '^python3 /usr/local/bin/vllm .*--headless'"


def tell_memory(node, available_mib):
    """The node sees a GB10's memory. Nothing is filled."""
    sizes = {"MemTotal": 120 << 10, "MemFree": available_mib, "MemAvailable": available_mib}
    text = "".join(f"{name}: {size << 10:12} kB\n" for name, size in sizes.items())
    node.root("dd of=/etc/meminfo conv=notrunc", input=text)


def curl_in(served):
    (line,) = (line for line in served.stdout.splitlines() if " curl " in line)
    return line


class Serve(Case):
    @classmethod
    def setUpClass(cls):
        cls.cluster = cls.boot_for_class("pair")
        cls.head, cls.worker = cls.cluster.nodes
        cls.publish_engine()
        cls.head.write("/opt/hub.py", SUPPORT / "hub.py")
        cls.head.start("python3 /opt/hub.py 9000").expect("serving")
        for node in cls.cluster.nodes:
            tell_memory(node, 116 << 10)
            node.root("echo /etc/meminfo /proc/meminfo none bind >>/etc/fstab; mount /proc/meminfo")
            node.root("SYSTEMCTL_SKIP_SYSV=1 systemctl --quiet enable docker.service")

        cls.cluster.up()
        began = time.monotonic()
        serve = f"braid serve test/Tiny --image {ENGINE} --stuck {STUCK_SECONDS}"
        cls.served = cls.head.run(f"HF_ENDPOINT=http://127.0.0.1:9000 {serve}")
        print(f"\nbraid serve took {time.monotonic() - began:.1f} s", file=sys.stderr)
        cls.curl = curl_in(cls.served)

    @classmethod
    def publish_engine(cls):
        """Leaves the image in the router's registry, and on no node."""
        cls.head.load_image()
        cls.head.write("/opt/image/vllm", SUPPORT / "engine.py", 0o755)
        cls.head.write("/opt/image/Dockerfile", f"FROM {IMAGE}\nCOPY vllm /usr/local/bin/\n")
        cls.head.root("docker build --quiet --tag engine:1 /opt/image")
        cls.head.push_image("engine:1")
        cls.head.root("docker system prune --all --force")

    def answers(self):
        done = self.head.run(f"{self.curl} --fail --max-time 2", status=None)
        if done.status == 0:
            self.assertEqual(json.loads(done.stdout)["choices"][0]["text"], answer_of(2))
        return done.status == 0

    def record(self):
        (record,) = self.worker.run("~/.cache/braid/builds/*/braid status --json").json()["jobs"]
        return record

    def log(self):
        return f"an answer; the log has:\n{self.head.run('braid logs tiny', status=None)}"

    def setUp(self):
        wait_until(lambda: self.record()["state"] == "ready", self.log)
        self.restarts = self.record()["restarts"]

    def recovers(self, fault, began):
        wait_until(self.answers, self.log, pause=0.1)
        print(f"an answer {time.monotonic() - began:.1f} s after {fault}", end=" ", file=sys.stderr)
        for node in self.cluster.nodes:
            self.assertEqual(len(node.run("docker ps --quiet").stdout.split()), 1)
        return self.record()

    def test_1_two_commands_give_an_answer_on_loopback_as_the_user(self):
        self.assertIn("test/Tiny answers at http://127.0.0.1:8000/v1", self.served.stdout)
        for step in ("fetching the image", "sending the image", "sending the model to spark2"):
            self.assertIn(step, self.served.stderr)
        self.assertTrue(self.answers())
        self.worker.run(f"curl {self.head.address}:8000/health", status=7)
        self.assertEqual(self.worker.run(f"ps -o user= -p $({WORKER})").stdout, "me\n")
        for node in self.cluster.nodes:
            self.assertEqual(node.run("find ~/.cache ! -user me").stdout, "")

    def test_2_a_pulled_cable(self):
        began, end = time.monotonic(), (self.head, 0)
        self.addCleanup(self.cluster.cable, end, self.cluster.pull(end))
        self.assertEqual(self.recovers("the cable was pulled", began)["restarts"], self.restarts)

    def test_3_a_lan_outage(self):
        began = time.monotonic()
        self.cluster.cut_lan(carrier=False)
        self.addCleanup(self.cluster.mend_lan)
        self.recovers("the LAN went out", began)
        time.sleep(STUCK_SECONDS + 2)
        self.assertTrue(self.answers())
        self.assertEqual(self.record()["restarts"], self.restarts)

    def test_4_a_killed_worker(self):
        self.worker.run(f"kill -KILL $({WORKER})")
        record = self.recovers("a worker was killed", time.monotonic())
        self.assertEqual(record["failure"]["node"], "spark2", record["failure"])
        self.assertEqual(record["restarts"], self.restarts + 1)

    def test_5_a_hung_worker(self):
        self.worker.run(f"kill -STOP $({WORKER})")
        record = self.recovers("a worker hung", time.monotonic())
        self.assertEqual(record["failure"]["node"], "spark2", record["failure"])
        self.assertEqual(record["restarts"], self.restarts + 1)

    def test_6_a_full_memory(self):
        began = time.monotonic()
        tell_memory(self.worker, 200)
        wait_until(lambda: self.worker.run(WORKER, status=None).status, self.log, pause=0.05)
        tell_memory(self.worker, 116 << 10)
        failure = self.recovers("the memory was full", began)["failure"]
        self.assertEqual(failure["node"], "spark2")
        self.assertIn("memory", failure["why"])

    def test_7_a_rebooted_head(self):
        began = time.monotonic()
        self.head.power_cut()
        self.head.boot()
        self.recovers("the head lost power", began)

    def test_8_a_laptop_replaces_it_offline_with_one_for_the_lan_that_starts_at_boot(self):
        laptop = self.cluster.laptop()
        serve = f"braid serve test/Tiny --hosts {self.cluster.hosts} --image {ENGINE}"
        served = laptop.run(f"HF_HUB_OFFLINE=1 {serve} --lan --at-boot", says="key is on spark1")
        self.curl = curl_in(served)
        self.assertTrue(self.answers())
        laptop.run(f"curl --fail {self.head.address}:8000/invocations -d ''", 22, says="401")
        shown = "/proc/[0-9]*/cmdline ~/.config/systemd ~/.local/state/braid/jobs/tiny/log"
        found = self.head.run(f"grep -rlsFf .config/braid/api.key {shown}", status=None)
        self.assertEqual(found.stdout, "")
        self.head.run("docker inspect braid-tiny-0 | grep -cFf .config/braid/api.key", 1, says="0")
        began = time.monotonic()
        self.cluster.reboot()
        self.recovers("every node was rebooted", began)

    def test_9_a_snapshots_folder_serves_and_stop_leaves_nothing(self):
        self.worker.run("rm -r .cache/huggingface")
        snapshot = ".cache/huggingface/hub/models--test--Tiny/snapshots/*/"
        self.curl = curl_in(self.head.run(f"braid serve {snapshot} --image {ENGINE}"))
        self.assertTrue(self.answers())
        self.head.run("braid stop tiny")
        for node in self.cluster.nodes:
            self.assertEqual(node.run("docker ps --all --quiet").stdout, "")


if __name__ == "__main__":
    main()
