"""The clusters, and the seeded storms of faults that strike them."""

import itertools
import random
from collections import namedtuple

# `nodes` has each process's node. `cables` names one end of each, and `ports` every end.
Cluster = namedtuple("Cluster", "lab nodes cables ports")
# `place` is a process for a stall, and otherwise as `braid lab cut` takes it.
Fault = namedtuple("Fault", "kind place start seconds silent share")


def pair(options, nodes=(0, 1)):
    return Cluster(f"pair {options}", nodes, ["0.0"], ["0.0", "1.0"])


def ring(size, options):
    cables = [f"{node}.0" for node in range(size)]
    ports = [f"{node}.{port}" for node in range(size) for port in (0, 1)]
    return Cluster(f"ring:{size} {options}", range(size), cables, ports)


def switch(size, options):
    ports = [f"{node}.0" for node in range(size)]
    return Cluster(f"switch:{size} {options}", range(size), ports, ports)


# With --twin-arp a node has Linux's defaults. Without, it is as `braid up` leaves it.
CLUSTERS = {
    "pair": pair("--twin-arp"),
    "pair-rdma": pair("--twin-arp --rdma"),
    "pair-shared": pair("", (0, 1, 0, 1)),
    "triangle-rdma": ring(3, "--rdma"),
    "ring": ring(4, "--twin-arp"),
    "ring-rdma": ring(4, "--twin-arp --rdma"),
    "switch": switch(3, "--twin-arp"),
    "switch-rdma": switch(4, "--twin-arp --rdma"),
}

WEIGHTS = {"stalls": 8, "half flaps": 4, "cable flaps": 3, "management flaps": 2, "lossy halves": 3}
# Most faults end before any of Braid's timers does. The longer ones end among them, or beyond.
BRIEF, SHORT, LONG, LONGEST = (0.001, 0.02), (0.02, 0.2), (0.2, 0.9), (0.9, 3.5)
# A storm's faults a second, and their lengths. Many long ones hold the job still, and test how it
# recovers. Brief or sparse ones strike it while data moves.
TEMPERS = [
    (40, [BRIEF]),
    (25, [BRIEF] * 4 + [SHORT]),
    (15, [BRIEF] * 8 + [SHORT] * 3 + [LONG]),
    (25, [BRIEF] * 7 + [SHORT] * 8 + [LONG] * 4 + [LONGEST]),
]
# Beyond BRAID_TIMEOUT's default. A job that lasts longer than this has one such stall.
LONG_STALL = 35


def draw_place(chance, cluster, kind):
    if kind == "stalls":
        return chance.randrange(len(cluster.nodes))
    if kind == "cable flaps":
        return chance.choice(cluster.cables)
    if kind == "management flaps":
        return f"{chance.choice(cluster.nodes)}.management"
    return f"{chance.choice(cluster.ports)}.{chance.randrange(2)}"


def draw_storm(chance, cluster):
    """Faults that overlap freely, but for those of one kind in one place."""
    storm = []
    busy_until = {}
    start = 0.0
    rate, lengths = chance.choice(TEMPERS)
    kinds = chance.sample(list(WEIGHTS), chance.choice([1, 2, 3, 5, 5, 5]))
    for _ in range(chance.randint(1, 60)):
        kind = chance.choices(kinds, [WEIGHTS[kind] for kind in kinds])[0]
        place = draw_place(chance, cluster, kind)
        seconds = chance.uniform(*chance.choice(lengths))
        silent = chance.random() < 0.5
        share = chance.choice([0.001, 0.01, 0.05, 0.3])
        if busy_until.get((kind, place), -1) < start:
            busy_until[kind, place] = start + seconds
            storm.append(Fault(kind, place, start, seconds, silent, share))
            start += chance.expovariate(rate)
    return storm


def add_long_stall(chance, cluster, storm):
    process = draw_place(chance, cluster, "stalls")
    start = chance.uniform(0, chance.choice([0.3, storm[-1].start]))
    others = [fault for fault in storm if (fault.kind, fault.place) != ("stalls", process)]
    return [*others, Fault("long stalls", process, start, LONG_STALL, False, 0)]


def storms(seed, cluster, seconds):
    """Each storm, with the seconds of calm after it. A long calm lets paths come back."""
    chance = random.Random(seed)
    longest = chance.choice([0, 1, 2, 3]) if seconds > LONG_STALL else None
    for number in itertools.count():
        storm = draw_storm(chance, cluster)
        if number == longest:
            storm = add_long_stall(chance, cluster, storm)
        yield storm, chance.choice([0, 0, 0, 0, 0.3, 2.5])
