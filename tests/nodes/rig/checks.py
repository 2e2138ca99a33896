"""What several tests look at."""

from .network import HALVES
from .sandbox import HERE

RANK = HERE.parent / "programs/rank.py"

LIST_FILES = r"""
find /etc/{netplan,NetworkManager,sysctl.d,security,systemd,modules-load.d} ~me/.ssh -type f \
    -printf '%p %u %m\n' -exec sha256sum {} + | sort
"""


def state_of(node):
    """The node's settings, in its files and in its kernel, which `braid down` must bring back."""
    links = node.root("ip -json link").json()
    addresses = node.addresses()
    return {
        "files": node.root(LIST_FILES).stdout.splitlines(),
        # Docker adds its bridge when it is first used.
        "devices": {
            link["ifname"]: (link["mtu"], "UP" in link["flags"], addresses[link["ifname"]])
            for link in links
            if link["ifname"] != "docker0"
        },
        "arp_ignore": [
            node.read(f"/proc/sys/net/ipv4/conf/{half}/arp_ignore")
            for half in HALVES[0] + HALVES[1]
        ],
        "rules": node.root("ip rule").stdout,
    }


def sums_of(count):
    """The sorted lines of `braid run`, when so many ranks of RANK have been right."""
    return [f"[{rank}] sum {count * (count + 1) // 2}" for rank in range(count)]
