"""The control address that `braid up` gives each node."""

import json
import re

from rig import HALVES, MANAGEMENT, NETWORK_MANAGER, NETWORKD, Case, each, main, wait_until

ECHO = """
import socket, threading
def serve(connection):
    while data := connection.recv(65536):
        connection.sendall(data)
server = socket.create_server(("", 7000))
print("listening", flush=True)
while True:
    threading.Thread(target=serve, args=server.accept()[:1]).start()
"""
# One connection to each address for as long as it runs, and an exchange for each line of input.
CALL = """
import socket, sys
calls = [socket.create_connection((address, 7000), 60) for address in sys.argv[1:]]
for word in sys.stdin:
    for call in calls:
        call.sendall(bytes(20000))
        left = 20000
        while left:
            left -= len(call.recv(left))
    print("done", word, flush=True)
"""
KNOCK = "import socket, sys; socket.create_connection((sys.argv[1], 7000), 2)"


def address_of(node):
    (address,) = node.addresses()["braid0"]
    return address.removesuffix("/32")


def is_idle(node):
    return node.root("systemctl is-active braid-control", status=None).stdout == "inactive\n"


def system_state(node):
    """All that a control address changes."""
    node.run("docker version")  # which changes some of it, when it first starts
    return node.root(
        "ls /sys/class/net; ip rule;"
        # NetworkManager numbers its metrics in the order in which the devices come up.
        "ip -4 route show table all | sed 's/ metric [0-9]*//' | sort;"
        "ip neighbour show nud permanent; iptables -S FORWARD;"
        "cd /proc/sys/net/ipv4/conf; grep . en*/{arp_*,forwarding,rp_filter,ignore_*};"
        "find /etc /usr/local -name '*braid*'; systemctl --all --plain | grep braid || true"
    ).stdout


class Control(Case):
    def listen(self, nodes):
        for node in nodes:
            node.start(["python3", "-c", ECHO]).expect("listening")

    def connect(self, cluster):
        """Has every node call every other, and keep those connections."""
        self.addresses = {node: address_of(node) for node in cluster.nodes}
        self.wait_for_the_fabric(cluster)
        self.listen(cluster.nodes)
        self.calls = [
            node.start(
                ["python3", "-c", CALL, *(a for n, a in self.addresses.items() if n is not node)]
            )
            for node in cluster.nodes
        ]
        self.exchange("at-first")

    def exchange(self, word):
        for call in self.calls:
            call.type(f"{word}\n")
        for call in self.calls:
            call.expect(f"done {word}")

    def way(self, node, other):
        said = node.root(f"ip route get {self.addresses[other]}", status=None).stdout
        return re.search(r" dev (\S+)|$", said)[1]

    def wait_for_the_fabric(self, cluster):
        pairs = [(a, b) for a in cluster.nodes for b in cluster.nodes if a is not b]
        wait_until(lambda: all(self.way(*pair) not in (None, MANAGEMENT) for pair in pairs))

    def outlive_faults(self, cluster, end):
        """The connections outlive a pulled cable, and once that is mended, the LAN."""
        far = cluster.pull(end)
        self.exchange("without-a-cable")
        cluster.cable(end, far)
        self.wait_for_the_fabric(cluster)
        cluster.cut_lan(carrier=False)
        self.exchange("without-the-lan")
        cluster.mend_lan()

    def test_an_adopted_pair(self):
        cluster = self.boot("nvidia-pair", managers=[NETWORKD, NETWORK_MANAGER])
        spark1, spark2 = cluster.nodes
        before = each(cluster.nodes, system_state)
        theirs = spark2.read("/etc/netplan/40-cx7.yaml")
        said = cluster.up().output
        self.assertIn("is kept as it is", said)
        self.assertNotIn("warning", said)
        self.assertEqual(spark2.read("/etc/netplan/40-cx7.yaml"), theirs)
        remembered = json.loads(spark2.read(".config/braid/cluster.json"))["nodes"]
        self.assertEqual([node["address"] for node in remembered], each(cluster.nodes, address_of))

        cluster.reboot()
        for node in cluster.nodes:
            for half in HALVES[1]:
                self.assertEqual(node.read(f"/proc/sys/net/ipv4/conf/{half}/arp_ignore"), "1\n")
        self.connect(cluster)
        self.outlive_faults(cluster, (spark1, 1))

        # The managers have dropped the LAN's routes by now.
        spark2.change_lease("192.168.50.72")
        far = cluster.pull((spark1, 1))
        self.exchange("with-a-new-lease")
        cluster.cable((spark1, 1), far)
        spark2.change_lease("192.168.50.12")
        self.wait_for_the_fabric(cluster)

        laptop = cluster.laptop()
        for node in cluster.nodes:
            laptop.root(f"ip route add {self.addresses[node]} via {node.address}")
            laptop.run(["python3", "-c", KNOCK, node.address])
            laptop.run(["python3", "-c", KNOCK, self.addresses[node]], status=1, says="timed out")

        spark1.talk("braid up", says="Nothing was changed")
        said = spark1.run("NCCL_DEBUG=INFO braid run -- braid bench all_reduce -b 1M -e 1M").output
        self.assertIn(HALVES[1][1], said)
        self.assertNotIn("WARN", said)
        spark1.talk("braid doctor --passive")
        spark1.talk("braid down")
        self.assertEqual(each(cluster.nodes, system_state), before)

    def test_a_ring_of_four_under_dockers_firewall(self):
        cluster = self.boot("ring", count=4, managers=[NETWORKD, NETWORK_MANAGER])
        each(cluster.nodes, lambda node: node.run("docker version"))
        cluster.nodes[1].root("iptables -S FORWARD", says="-P FORWARD DROP")
        self.assertNotIn("warning", cluster.up().output)
        self.connect(cluster)
        self.outlive_faults(cluster, (cluster.nodes[1], 0))
        cluster.nodes[0].talk("braid up --without control", says="remove  braid0")
        for node in cluster.nodes:
            self.assertNotIn("braid0", node.addresses())
            self.assertNotIn("10.207", node.root("iptables -S; ip rule").stdout)

    def test_a_switch_hides_a_pulled_cable_from_the_other_nodes(self):
        cluster = self.boot("switch", count=3, managers=[NETWORKD, NETWORK_MANAGER])
        cluster.up()
        self.connect(cluster)
        spark1, spark2, spark3 = cluster.nodes
        for node, other in (spark1, spark2), (spark2, spark1):
            far = cluster.pull((node, 1))
            self.exchange(f"without-{node.name}")
            self.assertEqual(self.way(spark3, node), MANAGEMENT)
            self.assertEqual(self.way(spark3, other), HALVES[1][0])
            cluster.cable((node, 1), far)
            self.wait_for_the_fabric(cluster)
        cluster.cut_lan()
        self.exchange("without-the-lan")
        for node in cluster.nodes:
            wait_until(lambda node=node: is_idle(node))


if __name__ == "__main__":
    main()
