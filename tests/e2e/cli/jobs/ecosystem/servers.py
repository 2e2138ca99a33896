"""Real launchers and servers, all inside a lab ring of four, which reaches no other host."""

import os
import shutil
import signal
import unittest
from pathlib import Path

from launchers import BENCH, BenchCase
from user import BRAID, NODES, ROOT, main_in_lab, on, processes, wait_until

GLOO = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print("sum", int(total))
"""
RAY = """
import os, ray, socket, time
ray.init(address="auto")
while len(ray.nodes()) < 2:
    time.sleep(1)
@ray.remote(num_cpus=0, resources={"node:192.168.0.12": 0.01})
def there(data):
    return socket.gethostname(), os.environ["LD_PRELOAD"], len(data)
print("answer", *ray.get(there.remote(ray.put(bytes(1 << 20)))))
"""


def needs(*programs):
    lacking = [program for program in programs if not shutil.which(program)]
    return unittest.skipIf(lacking, f"there is no {' or '.join(lacking)} on PATH")


def python_of(program):
    return Path(shutil.which(program)).with_name("python")


@needs("torchrun")
class Torch(BenchCase):
    def test_gloo_joins_opposite_nodes(self):
        done = self.braid("run", *on("node0", "node2"), python_of("torchrun"), "-c", GLOO)
        self.assertEqual(sorted(done.stdout.splitlines()), ["[0] sum 3", "[1] sum 3"])

    def test_the_benchmark_takes_its_rank_from_torchrun(self):
        torchrun = "torchrun --nnodes {nodes} --node-rank {rank} --nproc-per-node 2 --no-python"
        torchrun += " --master-addr {master} --master-port {port}"
        flags = [*on("node1", "node3"), "--fill", "--no-labels"]
        flags += ["-e", f"BRAID_KEY_FILE={self.key()}"]
        report = self.report("run", *flags, *torchrun.split(), BRAID, *BENCH)
        self.assert_ran_on(report, ["node1", "node1", "node3", "node3"])


@needs("ray")
class Ray(BenchCase):
    def test_the_recipe_joins_opposite_nodes_and_leaves_nothing(self):
        # Without a cluster file, Ray asks the clouds' metadata servers where it is.
        (self.folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        flags = [*on("node0", "node2"), "-e", "RAY_USAGE_STATS_ENABLED=0"]
        flags += ["-e", f"HOME={self.folder}", "-e", f"RAY_AUTH_TOKEN={os.urandom(32).hex()}"]
        flags += ["-e", "RAY_EXTRA=--num-cpus=1 --object-store-memory=100000000"]
        flags += ["-e", "RAY_HEAD_EXTRA=--include-dashboard=false --disable-usage-stats"]
        recipe = ROOT / "examples/ray.sh"
        done = self.braid("run", *flags, recipe, python_of("ray"), "-c", RAY)
        self.assertRegex(done.stdout, r"\[0\] answer node2 \S*libnccl.so.2 1048576")
        names = {path.read_text().strip() for path in Path("/proc").glob("[0-9]*/comm")}
        self.assertEqual([name for name in names if name.startswith(("ray", "gcs"))], [])


@needs("slurmctld", "slurmd", "srun", "munged")
class Slurm(BenchCase):
    def test_the_benchmark_takes_its_rank_from_srun(self):
        here = self.folder
        (here / "key").write_bytes(os.urandom(64))
        (here / "key").chmod(0o600)
        lines = f"""ClusterName=lab SlurmctldHost=node0 SlurmUser=root
            AuthInfo=socket={here}/munge StateSaveLocation={here} SlurmdSpoolDir={here}/%n
            SlurmctldPidFile={here}/pid SlurmdPidFile={here}/%n.pid ProctrackType=proctrack/pgid
            TaskPlugin=task/none MpiDefault=none SlurmdParameters=config_overrides""".split()
        lines += ["NodeName=node[0-3] CPUs=2", "PartitionName=all Nodes=ALL Default=YES"]
        (here / "slurm.conf").write_text("\n".join(lines) + "\n")
        conf = {"SLURM_CONF": here / "slurm.conf"}
        files = [f"--{kind}-file={here}/munge.{kind}" for kind in ("pid", "log", "seed")]
        self.start(
            "-Ff", f"--socket={here}/munge", f"--key-file={here}/key", *files, program="munged"
        )
        wait_until((here / "munge").exists)
        self.start("-D", program="slurmctld", **conf)
        for node in NODES:
            self.start("lab", "exec", node, "exec slurmd -D", **conf)
        conf["BRAID_KEY_FILE"] = self.key()
        report = self.report("-w", "node[1-3]", "-n", "4", BRAID, *BENCH, program="srun", **conf)
        self.assert_ran_on(report, ["node1", "node1", "node2", "node3"])


@needs("sshd", "ssh")
class Ssh(BenchCase):
    def test_a_job_runs_and_ends_when_its_connection_drops(self):
        if Path("/proc/self/uid_map").read_text().split()[2] == "1":
            self.skipTest("sshd cannot run as a user namespace's root")
        here = self.folder
        self.braid("-q", "-t", "ed25519", "-N", "", "-f", "key", program="ssh-keygen")
        Path("/run/sshd").mkdir(exist_ok=True)
        sshd = f"exec {shutil.which('sshd')} -D -f /dev/null -h {here}/key -oStrictModes=no"
        sshd += f" -oAuthorizedKeysFile={here}/key.pub -oPidFile=none"
        for node in ("node1", "node2"):
            self.start("lab", "exec", node, sshd)
        options = f"-F /dev/null -i {here}/key -oUserKnownHostsFile={here}/known"
        self.script(
            "bin/ssh", f'exec {shutil.which("ssh")} {options} -oStrictHostKeyChecking=no "$@"'
        )
        path = {"PATH": f"{here}/bin:{os.environ['PATH']}"}
        hosts = ["--hosts", "node1,node2"]
        wait_until(lambda: self.start("run", *hosts, "true", **path).wait() == 0)
        self.assert_ran_on(self.report(*BENCH, *hosts, **path), ["node1", "node2"])

        for drop in ("interrupt", "cable"):
            job = self.start("run", *hosts, "sleep", "7001", BRAID_TIMEOUT=5, **path)
            wait_until(lambda: len(processes("7001")) == 5)
            if drop == "cable":
                self.cut("--silent", "2.management")
                self.finish(job, 1, "lost node2")
            else:
                job.send_signal(signal.SIGINT)
                self.finish(job, -signal.SIGINT)
            wait_until(lambda: not processes("7001"))


if __name__ == "__main__":
    os.environ.pop("BRAID_LAB_SCRATCH", None)
    main_in_lab("ring:4")
