"""`braid run --docker`, `braid cp --image` and `braid env`, with real Docker on a chain."""

import signal

from rig import HOME, IMAGE, RANK, Case, each, main, sums_of, wait_until

# It notes each call's arguments, which Docker itself does not keep.
RECORDER = '#!/bin/sh\necho "$*" >>/tmp/calls-$(id -un)\nexec /usr/bin/docker "$@"\n'
# As NVIDIA's images have it: another library under NCCL's names, and a variable that leads there.
WITH_NCCL = f"""FROM {IMAGE}
RUN cd /usr/lib/*-linux-gnu && cp libm.so.6 libnccl.so.2.19.3 && cp libm.so.6 /opt/libnccl.so.2 \\
    && ln -s libnccl.so.2.19.3 libnccl.so.2 && ln -s libnccl.so.2 libnccl.so
ENV VLLM_NCCL_SO_PATH=/opt/libnccl.so.2 TF_NCCL_LIB=/opt/libnccl.so.2
"""


class Containers(Case):
    @classmethod
    def setUpClass(cls):
        cls.cluster = cls.boot_for_class("chain")
        cls.nodes = cls.spark1, cls.spark2, cls.spark3 = cls.cluster.nodes
        cls.cluster.up()
        for node in cls.nodes:
            node.write("/usr/local/bin/docker", RECORDER, 0o755)
            node.write("job/rank.py", RANK)
        each(cls.nodes[:2], lambda node: node.load_image())

    def setUp(self):
        for node in self.nodes:
            node.run(": >/tmp/calls-me")

    def calls(self, node, verb=""):
        return [line for line in node.read("/tmp/calls-me").splitlines() if line.startswith(verb)]

    def make(self, node, name, line):
        """An image of one file, which that line of shell prints. Returns its id."""
        node.run(f"{line} >file")
        return node.root(f"tar -C {HOME} -c file | docker import - {name}").stdout

    def id_on(self, node, name):
        return node.root(["docker", "inspect", "-f", "{{.Id}}", name]).stdout

    def test_a_container_gets_the_library_the_flags_and_the_users_own(self):
        flags = f"--docker {IMAGE} -e 'A=a b' -e TOKEN -v ~/job:/job:ro --docker-arg=--shm-size=1g"
        job = self.spark1.start(
            f"TOKEN=hush braid run --hosts spark1,spark2 {flags} -- python3 /job/rank.py --stay"
        )
        wait_until(lambda: job.stdout.count("\n") == 2 or job.status is not None)
        self.assertEqual(sorted(job.stdout.splitlines()), sums_of(2), job)

        (container,) = self.spark2.root("docker inspect $(docker ps -q)").json()
        host, settings = container["HostConfig"], container["Config"]["Env"]
        self.assertEqual((host["NetworkMode"], host["IpcMode"]), ("host", "host"))
        self.assertEqual((host["ShmSize"], host["Devices"]), (1 << 30, []))
        self.assertIn(f"{HOME}/job:/job:ro", host["Binds"])
        self.assertEqual(container["Path"], "/opt/braid/bin/braid")
        expected = {"A=a b", "RANK=1", "LD_PRELOAD=/opt/braid/lib/libnccl.so.2"}
        self.assertEqual(expected - set(settings), set())
        self.assertNotIn("hush", str(container))
        self.spark2.root("cat /proc/$(pgrep -f '^python3 /job')/environ", says="\0TOKEN=hush\0")
        address = dict(setting.split("=", 1) for setting in settings)["VLLM_HOST_IP"]
        self.assertIn(f"'{address}/", str(self.spark2.addresses()))
        self.assertIn("--ulimit memlock=-1:-1", self.calls(self.spark2, "run")[0])
        self.assertNotIn("hush", str(self.calls(self.spark2)))
        mounts = {mount["Destination"]: mount for mount in container["Mounts"]}
        self.assertFalse(mounts["/opt/braid/lib/libnccl.so.2"]["RW"])

        # The ranks are root's, so the user's `top` can reach them only by their folders.
        def placed():
            view = self.spark1.run("braid top --json --stuck 1000", status=None).json()
            return [[rank["node"] for rank in comm["ranks"]] for comm in view["communicators"]]

        wait_until(lambda: placed() == [["spark1", "spark2"]], placed)

        job.signal(signal.SIGTERM)
        job.finish(128 + signal.SIGTERM)
        for node in (self.spark1, self.spark2):
            node.root("pgrep -f 'rank[.]py'", status=1)
        self.assertFalse(self.spark2.exists(mounts["/opt/braid/pages"]["Source"]))

    def test_images_that_differ_are_refused_unless_forced(self):
        self.spark1.root(f"docker tag {IMAGE} llm:1")
        self.spark2.root("docker build -t llm:1 -", input=f"FROM {IMAGE}\nRUN touch /other")
        line = "braid run --hosts spark1,spark2 --docker llm:1"
        self.spark1.run(f"{line} true", status=1, says="on spark2 differ")
        self.assertEqual(self.calls(self.spark1, "run"), [])
        self.spark1.run(f"{line} --force true", says="warning: the layers")
        self.spark1.run("braid run --docker llm:1 true", status=1, says="No such image: llm:1")

    def test_an_image_goes_to_the_nodes_that_lack_it(self):
        image = self.make(self.spark1, "sent:1", "head -c 9000000 /dev/urandom")
        self.spark1.root("docker save sent:1 >/tmp/sent.tar")
        self.spark1.run("ssh spark2 /usr/bin/docker load </tmp/sent.tar")
        self.make(self.spark3, "sent:1", "echo older")
        self.spark1.run("braid cp --image sent:1")
        self.assertEqual({self.id_on(node, "sent:1") for node in self.nodes}, {image})
        self.assertEqual([len(self.calls(node, "load")) for node in self.nodes], [0, 0, 1])
        self.assertEqual(self.spark1.run("braid cp --image sent:1 --json").json()["sent_bytes"], 0)

    def test_a_relay_never_calls_docker(self):
        image = self.make(self.spark1, "far:1", "echo far")
        report = self.spark1.run("braid cp --image far:1 --json --hosts spark3").json()
        self.assertEqual(self.id_on(self.spark3, "far:1"), image)
        self.assertEqual(report["relays"], ["spark2"])
        self.assertEqual(self.calls(self.spark2), [])

    def test_a_failure_of_docker_fails_the_copy(self):
        line = "braid cp --image big:1 --hosts spark2"
        self.spark1.run(line, status=1, says="No such image")
        self.make(self.spark1, "big:1", "head -c 9000000 /dev/urandom")
        self.spark2.root("mount -t tmpfs -o size=1M full /var/lib/docker/tmp")
        self.addCleanup(self.spark2.root, "umount --lazy /var/lib/docker/tmp")
        self.spark1.run(line, status=1, says="spark2: `docker load` exited")

    def test_envs_flags_lead_every_name_to_braid_on_every_node(self):
        each(self.nodes[:2], lambda node: node.root("docker build -t nccl -", input=WITH_NCCL))
        alone = (
            "-v ~/job:/job -e RANK=0 -e WORLD_SIZE=1 -e MASTER_ADDR=127.0.0.1 -e MASTER_PORT=1234"
        )
        each_name = "for name in libnccl.so $VLLM_NCCL_SO_PATH $TF_NCCL_LIB; do"
        program = f"nccl sh -ec '{each_name} python3 /job/rank.py $name; done'"
        self.spark2.run(f"docker run --rm {alone} {program}", status=1, says="is not Braid")

        # A launcher gives these two itself, and Docker refuses a network twice.
        launchers = (
            "--network host --ipc host " + self.spark1.run("braid env --cluster --docker").stdout
        )
        for node, flags in (
            (self.spark1, "$(braid env --docker)"),
            (self.spark2, launchers.strip()),
        ):
            done = node.run(f"docker run --rm {flags} {alone} {program}")
            self.assertEqual(done.stdout, "sum 1\n" * 3)

        self.spark2.run("rm -r .local/share/braid")
        self.spark2.run(
            f"docker run --rm {launchers.strip()} nccl true", status=125, says="does not exist"
        )

    def test_sparkruns_options_lead_into_the_cache_that_it_mounts(self):
        for option, cache in (("", ".cache/huggingface"), (f"='{HOME}/a b'", "a b")):
            flags = self.spark1.run(f"braid env --sparkrun{option}").stdout.strip()
            line = f"docker run --rm -v '{HOME}/{cache}':/cache/huggingface {flags} {IMAGE}"
            self.spark2.run(f"{line} grep -c braid/libnccl.so.2 /proc/self/maps")

    def test_env_replaces_an_old_library_and_prints_nothing_for_part_of_a_cluster(self):
        self.spark3.write(".local/share/braid/libnccl.so.2", "an old one")
        path = self.spark1.run("braid env --cluster --library").stdout.strip()
        sums = {node.run(f"sha256sum <{path.removesuffix('.2')}").stdout for node in self.nodes}
        self.assertEqual(sums, {self.spark1.run("sha256sum </usr/lib/braid/libnccl.so.2").stdout})

        self.spark3.run("rm -r .local/share/braid; touch .local/share/braid")
        self.addCleanup(self.spark3.run, "rm .local/share/braid")
        done = self.spark1.run("braid env --cluster --docker", status=1, says="spark3: cannot put")
        self.assertEqual(done.stdout, "")


if __name__ == "__main__":
    main()
