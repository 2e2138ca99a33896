"""packaging/kubernetes/bench.yaml, with smaller sizes, in real pods on a ring of four.

The nodes have no device plugin and no registry. So each declares the two resources itself, and the
tests' image goes by the name of NVIDIA's.
"""

import json
import re

from installed import needs, prefix_of
from rig import IMAGE, Case, each, main, wait_until
from rig.sandbox import HERE

PROGRAMS = ["etcd", "coredns", "kubectl", "kubelet"]
PROGRAMS += ["kube-apiserver", "kube-controller-manager", "kube-scheduler"]
MANIFEST = HERE.parents[2] / "packaging/kubernetes/bench.yaml"
CONFIG = "/etc/kubernetes/config"
SOCKET = "/run/pods/containerd.sock"

# A node has no cgroup controllers, and may not lower a process's OOM score.
CONTAINERD = f"""version = 2
root = "/var/lib/docker/pods"
state = "/run/pods"
grpc.address = "{SOCKET}"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "pause:test"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{SOCKET}",
    "clusterDomain": "cluster.local",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": ["none"],
    "failSwapOn": False,
    "localStorageCapacityIsolation": False,
}
# kubelet reads the kernel's log, and insists on these settings. The kernel is the host's, so it
# gets plain files in their place.
COVER_KERNEL = """set -e
ln -s null /dev/kmsg
for setting in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1; do
    file=$(mktemp -p /run)
    echo ${setting#*=} >$file
    mount --bind $file /proc/sys/${setting%=*}
done"""
# The pods use the host's network, but a node is not ready without some plugin's file.
CNI = {"cniVersion": "0.4.0", "name": "none", "plugins": [{"type": "loopback"}]}
RESOURCES = {"status": {"capacity": {"nvidia.com/gpu": "1", "rdma/braid": "1"}}}


def config_for(address):
    server = {"server": f"https://{address}:6443", "insecure-skip-tls-verify": True}
    return {
        "clusters": [{"name": "it", "cluster": server}],
        "users": [{"name": "it", "user": {"token": "test"}}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "current-context": "it",
    }


@needs(*PROGRAMS)
class Kubernetes(Case):
    def setUp(self):
        self.cluster = self.boot("ring", 4, boot=False)
        self.nodes, self.head = self.cluster.nodes, self.cluster.nodes[0]
        for node in self.nodes:
            for prefix in set(map(prefix_of, PROGRAMS)):
                node.share(prefix)
            for name in PROGRAMS:
                node.root(["ln", "-s", prefix_of(name) / "bin" / name, "/usr/local/bin"])
            node.install_braid()
            node.write(CONFIG, json.dumps(config_for(self.head.address)))
        self.cluster.boot()
        self.cluster.up()
        self.start_control_plane()
        each(self.nodes, self.join)

    def kubectl(self, line, **options):
        return self.head.run(f"kubectl --kubeconfig {CONFIG} {line}", **options)

    def serve(self, node, line):
        node.root(
            ["systemd-run", "--unit", f"k8s-{line.split()[0]}", "-pRestart=always", *line.split()]
        )

    def start_control_plane(self):
        head, key = self.head, "/etc/kubernetes/key"
        head.root(f"openssl genrsa -out {key}")
        head.write("/etc/kubernetes/tokens", "test,admin,1,system:masters\n")
        dns = f".:53 {{\nkubernetes cluster.local {{\nkubeconfig {CONFIG}\n}}\n}}\n"
        head.write("/etc/Corefile", dns)
        self.serve(head, "etcd --data-dir /run/etcd")
        self.serve(
            head,
            f"""kube-apiserver --etcd-servers=http://127.0.0.1:2379 --service-account-issuer=test
            --service-account-key-file={key} --service-account-signing-key-file={key}
            --token-auth-file=/etc/kubernetes/tokens --service-cluster-ip-range=10.96.0.0/24
            --kubelet-preferred-address-types=InternalIP""",
        )
        wait_until(lambda: self.kubectl("get --raw /readyz", status=None).status == 0, pause=2)
        for program in ("kube-controller-manager", "kube-scheduler"):
            self.serve(head, f"{program} --kubeconfig {CONFIG} --leader-elect=false")
        self.serve(head, "coredns -conf /etc/Corefile")

    def join(self, node):
        node.root(COVER_KERNEL)
        node.write("/etc/kubernetes/containerd.toml", CONTAINERD)
        node.write("/etc/cni/net.d/none.conflist", json.dumps(CNI))
        kubelet = KUBELET | {"clusterDNS": [self.head.address]}
        node.write("/etc/kubernetes/kubelet", json.dumps(kubelet))
        self.serve(node, "containerd --config /etc/kubernetes/containerd.toml")
        node.load_image()
        image = re.search(r"image: (\S+)", MANIFEST.read_text())[1]
        node.root(f"""set -e
            docker tag {IMAGE} {image}
            printf 'FROM {IMAGE}\\nENTRYPOINT ["sleep", "infinity"]' | docker build -t pause:test -
            docker save {image} pause:test | ctr -a {SOCKET} -n k8s.io images import -""")
        self.serve(node, f"kubelet --kubeconfig {CONFIG} --config /etc/kubernetes/kubelet")
        patch = f"patch node {node} --subresource status --patch '{json.dumps(RESOURCES)}'"
        wait_until(lambda: self.kubectl(patch, status=None).status == 0, node.name, pause=2)

    def test_the_job_runs_a_rank_on_each_node(self):
        self.head.write("bench.yaml", MANIFEST.read_text().replace("-e, 256M", "-e, 1M"))
        self.kubectl("create secret generic braid-key --from-file=$HOME/.config/braid/cluster.key")
        apply = "apply --validate=strict --warnings-as-errors -f"
        wrong = MANIFEST.read_text().replace("hostNetwork", "hostNet")
        self.kubectl(f"{apply} -", input=wrong, status=1, says="unknown field")
        self.kubectl(f"{apply} bench.yaml")

        def outcomes():
            conditions = (
                self.kubectl("get job braid-bench -o json").json()["status"].get("conditions", [])
            )
            return {condition["type"] for condition in conditions} & {"Complete", "Failed"}

        ended = wait_until(outcomes, lambda: self.kubectl("describe pods").stdout, 600, pause=3)
        log = self.kubectl("logs --selector job-name=braid-bench --tail -1").stdout
        self.assertEqual(ended, {"Complete"}, log)
        for node in self.nodes:
            self.assertIn(node.name, log)


if __name__ == "__main__":
    main()
