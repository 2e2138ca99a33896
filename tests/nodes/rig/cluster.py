"""Nodes, their cables and their LAN, as an owner has them before Braid."""

from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

from .layouts import LAYOUTS
from .network import HALVES, SWITCH, Network
from .node import BUILD, NETWORKD, Node, netplan
from .process import wait_until
from .router import Router
from .sandbox import host

LAPTOP_NUMBER = 40


def each(nodes, action):
    """Calls action(node) for all the nodes at once, and returns the results."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(action, nodes))


class Cluster:
    def __init__(
        self,
        layout="pair",
        count=None,
        managers=(NETWORKD,),
        docker_group=True,
        ssh_keys=True,
        build=BUILD,
        boot=True,
    ):
        """Makes spark1, spark2 and so on, which take `managers` in turn.

        spark1 alone has Braid, from `build`, unless that is None. With `ssh_keys`, its user has
        a key that every node accepts, and knows their host keys; else there is only the password.
        With boot=False, change the nodes' files and then call boot().
        """
        self._layout = LAYOUTS[layout]
        count = count or self._layout.count
        self._docker_group, self._ssh_keys, self._build = docker_group, ssh_keys, build
        self._network = Network()
        self.router = Router(self._network)
        self._others = [self.router]
        self._key = self._network.folder / "key"
        host("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "owner", "-f", self._key)
        self.nodes = [
            Node(f"spark{number}", number, self.router, manager, docker_group)
            for number, manager in zip(range(1, count + 1), cycle(managers))
        ]
        self.hosts = ",".join(node.name for node in self.nodes)

        for index, node in enumerate(self.nodes):
            if self._layout.ethernets:
                text = netplan(self._layout.ethernets(index, count))
                node.write("/etc/netplan/40-cx7.yaml", text, 0o600)
            if ssh_keys:
                node.write(".ssh/authorized_keys", self._key.with_suffix(".pub"), 0o600)
        self._equip(self.nodes[0])
        for (index, port), far in self._layout.cables(count):
            far_end = far if far == SWITCH else (self.nodes[far[0]], far[1])
            self.cable((self.nodes[index], port), far_end)
        if self._layout.switch_has_dhcp:
            self.cable((self.router, 0), SWITCH)
        if boot:
            self.boot()

    def _equip(self, seat):
        """Makes a machine one at which the owner works."""
        if self._build:
            seat.install_braid(self._build)
        if self._ssh_keys:
            seat.write(".ssh/id_ed25519", self._key, 0o600)
            known = (
                f"{node.name},{node.address} {node.read('/etc/ssh/ssh_host_ed25519_key.pub')}"
                for node in self.nodes
            )
            seat.write(".ssh/known_hosts", "".join(known))

    def boot(self):
        """Boots the nodes that are off, and waits for the addresses of their cabled halves."""
        off = [node for node in self.nodes if not node.pid]
        for node in off:
            node.power_on()
        for node in off:
            node.wait_for_boot()
            if self._layout.ethernets and node.exists("/etc/netplan/40-cx7.yaml"):
                self._wait_for_addresses(node)

    def _wait_for_addresses(self, node):
        named = self._layout.ethernets(node.number - 1, len(self.nodes))
        cabled = [HALVES[port] for machine, port in self._network.cables if machine is node]
        names = [name for halves in cabled for name in halves if name in named]
        wait_until(lambda: all(map(node.addresses().get, names)), f"the addresses of {node}")

    def reboot(self):
        for node in self.nodes:
            node.shut_down()
        self.boot()

    def laptop(self):
        """Boots a machine on the LAN that is no node, with Braid and ssh as spark1 has them."""
        laptop = Node("laptop", LAPTOP_NUMBER, self.router, NETWORKD, self._docker_group, False)
        self._others.append(laptop)
        self._equip(laptop)
        laptop.boot()
        return laptop

    def up(self, *flags):
        """Runs `braid up` on all the nodes, as the owner does on spark1."""
        return self.nodes[0].talk(["braid", "up", "--hosts", self.hosts, *flags])

    def cable(self, end, far):
        """Plugs a cable in. Each end is (node, 0) or (node, 1); the far one may be SWITCH."""
        self._network.cable(end, far)

    def pull(self, end):
        """Pulls the cable at (node, port), and returns its far end."""
        return self._network.pull(end)

    def cut_lan(self, carrier=True):
        """Nothing crosses the LAN. With carrier=False the nodes notice, as if the router died."""
        self._network.set_lan(False, carrier)

    def mend_lan(self):
        self._network.set_lan(True, True)

    def close(self):
        for machine in self.nodes + self._others:
            machine.erase_disk()
        self._network.close()
