"""`braid run --docker` and `braid cp --image`, against docker.py in place of Docker."""

import json
import os
import random
import shlex
from pathlib import Path

from user import HERE, NODES, PYTHON, RANK, Case, main_in_lab, on, processes, wait_until


class Containers(Case):
    def setUp(self):
        super().setUp()
        self.script("bin/docker", f'exec {shlex.join([*PYTHON, str(HERE / "docker.py")])} "$@"')
        self.docker = {"PATH": f"{self.folder}/bin:{os.environ['PATH']}", "STORE": self.folder}
        for node in NODES:
            (self.folder / node).mkdir()

    def give_image(self, data, *nodes):
        for node in nodes:
            (self.folder / node / "llm:1").write_bytes(data)

    def calls(self, node, verb):
        calls = map(json.loads, (self.folder / node / "calls").read_text().splitlines())
        return [call for call in calls if call[0] == verb]

    def test_a_container_gets_the_library_the_flags_and_the_users_own(self):
        self.give_image(b"same", *NODES)
        flags = ["-e", "A=a b", "-e", "TOKEN", "-v", "/models:/m:ro", "--docker-arg=--shm-size=1g"]
        words = ["run", *on("node1", "node2"), "--docker", "llm:1", *flags, "--", *RANK, "0"]
        job = self.start(*words, TOKEN="hush", **self.docker)
        self.assertEqual({job.stdout.readline() for _ in "01"}, {"[0] sum 3\n", "[1] sum 3\n"})
        (call,) = self.calls("node2", "run")
        for part in (
            "--network host",
            "--ipc host",
            "--ulimit memlock=-1:-1",
            "-v /models:/m:ro --shm-size=1g",
            "-e 'A=a b'",
            "-e TOKEN ",
            "-e RANK=1",
            "-e VLLM_HOST_IP=10.100.1.2",
            "-e LD_PRELOAD=/opt/braid/lib/libnccl.so.2",
            ":/opt/braid/lib/libnccl.so.2:ro",
            "--entrypoint /opt/braid/bin/braid llm:1",
        ):
            self.assertIn(part, shlex.join(call))
        self.assertNotIn("hush", str(call))
        self.assertEqual("/dev/infiniband" in call, Path("/dev/infiniband").exists())

        # From a process namespace of its own, `top` can reach the ranks only by their folders.
        apart = ["--pid", "--fork", "--mount-proc", "braid", "top", "--json", "--stuck", "1000"]
        wait_until(lambda: len(list(Path("/dev/shm").glob("braid-job-*/braid-pulse-*"))) >= 2)
        comms = self.report(*apart, program="unshare")["communicators"]
        self.assertIn(["node1", "node2"], [[r["node"] for r in comm["ranks"]] for comm in comms])

        (pages,) = [word.split(":")[0] for word in call if word.endswith(":/opt/braid/pages")]
        job.terminate()
        self.finish(job, -15)
        self.assertEqual(processes(HERE / "rank.py"), [])
        self.assertFalse(Path(pages).exists())

    def test_images_that_differ_are_refused_unless_forced(self):
        self.give_image(b"one", "node0", "node1")
        self.give_image(b"other", "node2")
        words = ["run", *on("node0", "node1", "node2"), "--docker", "llm:1"]
        self.braid(*words, "true", status=1, says="on node2 differ", **self.docker)
        self.assertEqual(self.calls("node0", "run"), [])
        self.braid(*words, "--force", "true", says="warning: the layers", **self.docker)
        words = ["run", *on(), "--docker", "llm:1", "true"]
        self.braid(*words, status=1, says="No such image: llm:1", **self.docker)

    def test_an_image_goes_to_the_nodes_that_lack_it(self):
        data = random.randbytes(9_000_000)
        self.give_image(data, "node0", "node1")
        self.give_image(b"older", "node2")
        self.braid("cp", "--image", "llm:1", *on(), **self.docker)
        for node in NODES:
            self.assertTrue((self.folder / node / "llm:1").read_bytes() == data)
        self.assertEqual([len(self.calls(node, "load")) for node in NODES], [0, 0, 1, 1])
        again = self.report("cp", "--image", "llm:1", "--json", *on(), **self.docker)
        self.assertEqual(again["sent_bytes"], 0)

    def test_a_relay_never_calls_docker(self):
        self.give_image(data := random.randbytes(100_000), "node0")
        report = self.report("cp", "--image", "llm:1", "--json", *on("node2"), **self.docker)
        self.assertTrue((self.folder / "node2/llm:1").read_bytes() == data)
        (relay,) = report["relays"]
        self.assertEqual(list((self.folder / relay).iterdir()), [])

    def test_a_failure_of_docker_fails_the_copy(self):
        words = ["cp", "--image", "llm:1", *on("node1")]
        self.braid(*words, status=1, says="No such image", **self.docker)
        self.give_image(bytes(9_000_000), "node0")
        (self.folder / "node1/full").touch()
        self.braid(*words, status=1, says="node1: `docker load` exited", **self.docker)


if __name__ == "__main__":
    main_in_lab("ring:4")
