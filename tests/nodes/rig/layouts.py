"""How owners have cabled and addressed their nodes, by the public guides."""

from collections.abc import Callable
from dataclasses import dataclass

from .network import HALVES, SWITCH


def pair(count, port=0):
    assert count == 2, "a pair has two nodes"
    return [((0, port), (1, port))]


def ring(count):
    return [((node, 0), ((node + 1) % count, 1)) for node in range(count)]


def chain(count):
    return ring(count)[:-1]


def switch(count):
    return [((node, 1), SWITCH) for node in range(count)]


def static(address, **more):
    return {"dhcp4": False, **more, "addresses": [f"{address}/24"]}


def planes(first):
    """A /24 for each half of port 1, which all nodes share."""
    return lambda node, count: {
        name: static(f"192.168.{100 + half}.{first + node}") for half, name in enumerate(HALVES[1])
    }


def nvidia_ring(node, count):
    """The cables have their subnets in the order 1-2, 1-3, 2-3, and the lower node is .1."""
    ethernets = {}
    for port, far in enumerate([(node + 1) % count, (node - 1) % count]):
        for half, name in enumerate(HALVES[port]):
            ethernets[name] = static(f"192.168.{2 * (node + far - 1) + half}.{1 + (node > far)}")
    return ethernets


def eugr_ring(node, count):
    more = {"dhcp6": False, "link-local": [], "mtu": 9000}
    return {
        name: static(f"10.20.{2 * ((node - port) % count) + half}.{11 + node}", **more)
        for port, names in enumerate(HALVES)
        for half, name in enumerate(names)
    }


def alike(names, settings):
    return lambda node, count: dict.fromkeys(names, settings)


@dataclass
class Layout:
    count: int
    # The cables among so many nodes, which count from 0.
    cables: Callable
    # The `ethernets` of a node's netplan file. Fresh nodes have no such file.
    ethernets: Callable | None = None
    switch_has_dhcp: bool = False


LINK_LOCAL = {"link-local": ["ipv4"]}
LAYOUTS = {
    "loose": Layout(1, lambda count: []),
    "pair": Layout(2, pair),
    "ring": Layout(3, ring),
    "chain": Layout(3, chain),
    "switch": Layout(3, switch),
    "nvidia-pair": Layout(2, lambda count: pair(count, 1), planes(10)),
    "nvidia-pair-link-local": Layout(2, pair, alike([port[0] for port in HALVES], LINK_LOCAL)),
    "nvidia-ring": Layout(3, ring, nvidia_ring),
    "nvidia-switch": Layout(4, switch, planes(1)),
    "nvidia-switch-dhcp": Layout(4, switch, alike(HALVES[1], {"dhcp4": True}), True),
    "nvidia-switch-link-local": Layout(4, switch, alike(HALVES[1], LINK_LOCAL)),
    "eugr-ring": Layout(4, ring, eugr_ring),
}
