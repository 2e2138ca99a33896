"""A service that starts again on nodes that have changed under it."""

from rig import IMAGE, Case, each, main, wait_until

KEY = "sesame-0123456789"
SHOW = (
    "echo on $GLOO_SOCKET_IFNAME with $(ls /newer /dev/infiniband/* 2>/dev/null); exec sleep 7006"
)
# ssh goes on, and nothing else reaches a control address.
SHUT = """table shut { chain in {
    type filter hook input priority 0;
    ip daddr ADDRESS tcp dport != 22 reject with tcp reset
}; }
"""


class Restarts(Case):
    @classmethod
    def setUpClass(cls):
        cls.cluster = cls.boot_for_class("nvidia-pair")
        cls.head, cls.worker = cls.cluster.nodes
        each(cls.cluster.nodes, lambda node: node.load_image())
        cls.before_up = cls.head.run(f"braid run --hosts {cls.cluster.hosts} true").stderr
        cls.cluster.up()

    def serve(self):
        words = ["braid", "run", "--service", "--name", "llm", "--docker", IMAGE, "sh", "-c", SHOW]
        self.head.run(words)
        self.addCleanup(self.head.run, "braid stop llm")

    def wait_for(self, condition):
        def look():
            return condition(self.head.run("braid status --json llm").json()["jobs"][0])

        wait_until(look, lambda: self.head.run("braid logs llm"), 90, pause=0.5)

    def kill_and_wait_for(self, obstacle):
        self.worker.run("docker kill braid-llm-1")
        self.wait_for(lambda job: job["obstacle"] or job["restarts"])
        self.head.run("braid logs llm", says=obstacle)

    def second_start_of(self, rank):
        def lines():
            log = self.head.run("braid logs llm").stdout.splitlines()
            return [line[4:] for line in log if line.startswith(f"[{rank}] on ")][1:]

        self.wait_for(lambda job: job["restarts"])
        return wait_until(lines)[0]

    def give_rdma(self):
        self.worker.root("mkdir /dev/infiniband && mknod /dev/infiniband/uverbs0 c 1 3")
        self.addCleanup(self.worker.root, "rm -rf /dev/infiniband")

    def test_a_job_is_told_the_cure_for_plain_tcp_on_a_cable(self):
        self.assertIn("stall while its cable is out; `braid up`", self.before_up)
        self.assertEqual(self.head.run("braid run true").stderr, "")

    def test_it_keeps_its_image_when_the_tag_moves(self):
        self.serve()
        self.head.root(f"docker tag {IMAGE} older")
        self.addCleanup(self.head.root, f"docker tag older {IMAGE}")
        self.head.root(f"docker build -t {IMAGE} -", input=f"FROM {IMAGE}\nRUN touch /newer")
        self.worker.run("docker kill braid-llm-1")
        self.assertEqual(self.second_start_of(0), "on braid0 with")

    def test_it_waits_for_its_control_addresses(self):
        self.serve()
        address = self.worker.run("ip -brief -4 address show braid0").stdout.split()[-1]
        self.worker.root("nft -f -", input=SHUT.replace("ADDRESS", address))
        self.kill_and_wait_for("no longer joins every pair")
        self.worker.root("nft delete table shut")
        self.assertEqual(self.second_start_of(1), "on braid0 with")

    def test_it_waits_for_rdma(self):
        self.give_rdma()
        self.serve()
        self.worker.root("rm -r /dev/infiniband")
        self.kill_and_wait_for("lacks the /dev/infiniband")
        self.give_rdma()
        self.assertEqual(self.second_start_of(1), "on braid0 with /dev/infiniband/uverbs0")

    def test_it_does_not_wait_for_ever(self):
        self.give_rdma()
        self.serve()
        self.worker.root("rm -r /dev/infiniband")
        self.worker.run("docker kill braid-llm-1")
        self.assertEqual(self.second_start_of(1), "on braid0 with")
        self.head.run("braid logs llm", says="and it starts without")

    def test_docker_never_learns_a_secret(self):
        flags = f"--detach --name llm --docker {IMAGE} -e HF_TOKEN={KEY} -e LONG -e EMPTY"
        program = "sh -c 'echo ${#HF_TOKEN} ${#LONG} ${EMPTY+set}; sleep 7006'"
        self.head.run(f"LONG=$(printf %099999d) EMPTY= braid run {flags} {program}")
        self.addCleanup(self.head.run, "braid stop llm")
        wait_until(lambda: f"[1] {len(KEY)} 99999 set\n" in self.head.run("braid logs llm").stdout)
        self.assertNotIn(KEY, self.worker.run("docker inspect braid-llm-1").stdout)
        self.worker.root(f"grep -rl {KEY} /var/lib/docker/containers", status=1)

    def test_nor_the_id_of_a_rendezvous(self):
        words = f"--docker {IMAGE} -e BRAID_DEVICE=cpu -- braid bench all_reduce --gap 100000"
        self.head.run(f"braid run --detach --name llm {words}")
        self.addCleanup(self.head.run, "braid stop llm")
        wait_until(lambda: "[0] #" in self.head.run("braid logs llm").stdout, timeout=60)
        self.assertNotIn("BRAID_RUN_ID", self.worker.run("docker inspect braid-llm-1").stdout)


if __name__ == "__main__":
    main()
