"""The recipes of docs/launchers.md, with the real launchers. A small program takes vLLM's place."""

import os
import unittest
from pathlib import Path

from installed import needs, prefix_of
from rig import HALVES, HOME, IMAGE, RANK, Case, main, wait_until

EUGR = os.environ.get("EUGR")
# The nodes have no GPU, and may not grant what else these flags ask. Docker gets all the others.
DOCKER = """#!/usr/bin/env python3
import os, re, sys
line = "\\1".join(["docker", *sys.argv[1:]])
refused = "--privileged|--gpus.[^\\1]*|--device.nvidia[^\\1]*|--ulimit.(memlock|nofile)[^\\1]*"
os.execv("/usr/bin/docker", re.sub(f"\\1({refused})", "", line).split("\\1"))
"""
# sparkrun places ranks only where it sees a GPU.
NVIDIA_SMI = """#!/bin/sh
case $1 in
*=name,memory.total) echo 'NVIDIA GB10, [N/A]' ;;
*=compute_cap) echo 12.1 ;;
*) exit 1 ;;
esac
"""
VLLM = """#!/bin/bash
while (($#)); do
    case $1 in
    --node-rank) export RANK=$2 ;;
    --nnodes) export WORLD_SIZE=$2 ;;
    --master-addr) export MASTER_ADDR=$2 ;;
    --master-port) export MASTER_PORT=$2 ;;
    esac
    shift
done
python3 /workspace/rank.py --stay "$VLLM_NCCL_SO_PATH" 2>&1 | tee /tmp/said
"""
DOCKERFILE = f"""FROM {IMAGE}
ENV VLLM_NCCL_SO_PATH=/usr/local/lib/nccl/libnccl.so.2
COPY vllm /usr/local/bin/
COPY . /workspace/
WORKDIR /workspace
"""
SPARKRUN_RECIPE = f"""recipe_version: "2"
model: {HOME}/model
runtime: vllm-distributed
container: engine:test
defaults: {{tensor_parallel: 2}}
command: vllm serve {{model}} -tp {{tensor_parallel}}
"""
COMPOSE = """services:
  vllm:
    image: engine:test
    network_mode: host
    ipc: host
    volumes: ["./model:/model"]
    environment:
      NCCL_SOCKET_IFNAME: enp1s0f1np1
      VLLM_NCCL_SO_PATH: /usr/local/lib/nccl/libnccl.so.2
    command: vllm serve /model --nnodes 2 --node-rank ${NODE_RANK}
      --master-addr 192.168.100.10 --master-port 29500
"""
# As vLLM's Ray executor does, it gives the workers the head's variable.
RAY_DRIVER = """
import os, ray, subprocess, sys
ray.init(address="auto")
master = sys.argv[1]
@ray.remote(num_cpus=0)
def rank(number, copied):
    job = dict(RANK=str(number), WORLD_SIZE="2", MASTER_ADDR=master, MASTER_PORT="29500")
    words = ["python3", "/workspace/rank.py", copied]
    return subprocess.check_output(words, env=os.environ | job, text=True)
copied = os.environ["VLLM_NCCL_SO_PATH"]
ranks = [
    rank.options(resources={f"node:{address}": 0.01}).remote(number, copied)
    for number, address in enumerate(sys.argv[1:])
]
print("answers", [answer.strip() for answer in ray.get(ranks)])
"""
ADDRESSES = ["192.168.100.10", "192.168.100.11"]


class Launchers(Case):
    def prepare(self, program, files=None, steps=""):
        """A pair by NVIDIA's guide, with the owner's image on both, and Braid on the first."""
        self.cluster = self.boot("nvidia-pair", boot=False)
        self.nodes, self.head = self.cluster.nodes, self.cluster.nodes[0]
        files = {"Dockerfile": DOCKERFILE + steps, "vllm": VLLM, "rank.py": RANK, **(files or {})}
        for node in self.nodes:
            node.share(prefix_of(program))
            node.root(["ln", "-s", prefix_of(program) / "bin" / program, "/usr/local/bin"])
            node.write("/usr/local/bin/docker", DOCKER, 0o755)
            node.write("model/config.json", "{}")
            node.write("model/model.safetensors", "weights")
            for name, content in files.items():
                node.write(f"image/{name}", content, 0o755)
        self.cluster.boot()
        self.cluster.up()
        self.head.load_image()
        self.head.run("docker build -t engine:test image && braid cp --image engine:test")

    def assert_the_ranks_sum(self):
        for node in self.nodes:
            line = "docker exec $(docker ps -q) cat /tmp/said"
            said = wait_until(lambda node=node, line=line: node.run(line, status=None).stdout)
            self.assertEqual(said, "sum 3\n")

    @needs("docker-compose")
    def test_compose(self):
        self.prepare("docker-compose")
        self.head.write("job/docker-compose.yml", COMPOSE)
        self.head.run("cd job && braid env --cluster --compose vllm >compose.override.yaml")
        self.head.run("braid cp job '~/job'")
        for rank, node in enumerate(self.nodes):
            node.run(f"cd job && NODE_RANK={rank} docker-compose up --detach")
        self.assert_the_ranks_sum()

    @needs("sparkrun")
    def test_sparkrun(self):
        self.prepare("sparkrun")
        for node in self.nodes:
            node.write("/usr/local/bin/nvidia-smi", NVIDIA_SMI, 0o755)
        self.head.write("recipe.yaml", SPARKRUN_RECIPE)
        self.head.write(".config/sparkrun/registries.yaml", "registries: []\n")
        self.head.run(f"""export SPARKRUN_NO_TELEMETRY=1
            flags=$(braid env --sparkrun) &&
            sparkrun run recipe.yaml $flags --hosts {self.cluster.hosts} \
                --offline --trust --no-auto-detect --no-sync-tuning --no-ready-wait""")
        self.assert_the_ranks_sum()

    @needs("ray")
    @unittest.skipUnless(EUGR, "EUGR does not name a checkout of eugr/spark-vllm-docker")
    def test_eugrs_scripts(self):
        files = {"run-cluster-node.sh": Path(EUGR, "run-cluster-node.sh"), "driver.py": RAY_DRIVER}
        # Without a cluster file, Ray asks the clouds' metadata servers where it is.
        files["ray_bootstrap_config.yaml"] = "provider: {type: local}\n"
        ray = prefix_of("ray")
        steps = f"""COPY ray_bootstrap_config.yaml /root/
            ENV PATH={ray}/bin:/usr/bin:/usr/sbin RAY_AUTH_TOKEN={os.urandom(32).hex()}"""
        self.prepare("ray", files, steps)
        for name in ("launch-cluster.sh", "autodiscover.sh"):
            self.head.write(name, Path(EUGR, name), 0o755)
        self.head.run(
            f"""flags=$(braid env --cluster --docker) &&
            VLLM_SPARK_EXTRA_DOCKER_ARGS="$flags -v {ray}:{ray}" \
                ./launch-cluster.sh -t engine:test \
                -n {",".join(ADDRESSES)} --eth-if {HALVES[1][0]} --ib-if rocep1s0f1,roceP2p1s0f1 \
                exec python3 driver.py {" ".join(ADDRESSES)}""",
            says="answers ['sum 3', 'sum 3']",
            timeout=600,
        )


if __name__ == "__main__":
    main()
