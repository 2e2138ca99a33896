"""map, up and down on the running kernel."""

import contextlib
import ipaddress
import json
import re
import socket
import subprocess
import time

from lab import (
    A0,
    A1,
    B0,
    B1,
    BARE,
    HALVES,
    RSH,
    a_job_on,
    addresses,
    braid,
    doctor,
    export,
    lab,
    main,
    nodes,
    on,
    plant,
    reach,
    root,
    run,
    same,
    states,
    tests,
)

SHAPES = {
    "pair --twin-arp": ("a pair", ["cable 0.0 1.0"]),
    "ring:2 --mixed-names": ("a pair with two cables", ["cable 0.0 1.1", "cable 0.1 1.0"]),
    "0.0-1.0,1.1-2.1,2.0-0.1": ("a ring of 3", ["cable 0.0 1.0", "cable 0.1 2.0", "cable 1.1 2.1"]),
    "0.0-2.1,2.0-1.0,1.1-3.1,3.0-0.1 --decoys=wifi,docker": (
        "a ring of 4",
        ["cable 0.0 2.1", "cable 0.1 3.0", "cable 1.0 2.0", "cable 1.1 3.1"],
    ),
    "chain:3 --no-ipv6": ("a chain of 3", ["cable 0.0 1.1", "cable 1.0 2.1"]),
    "switch:3": ("3 nodes on a switch", ["switch 0.0 1.0 2.0"]),
    "0.0-s0,1.1-s0": ("2 nodes on a switch", ["switch 0.0 1.1"]),
}


def links_of(found):
    return sorted(
        " ".join([link["kind"], *(f"{end['node'][4:]}.{end['port']}" for end in link["ends"])])
        for link in found["links"]
    )


def from_bare_ports(shape, links):
    on(
        1,
        "; ".join(
            f"ip link set {name} down"
            for name in addresses(1)
            if name in HALVES or name.startswith("eth")
        ),
    )
    before = states()
    found = json.loads(braid("map --json").stdout)
    same((found["shape"], links_of(found)), (shape, links))
    braid("up --dry-run", says="That is what would change")
    same(states(), before)

    braid("up --yes", says="The fabric is up")
    after = states()
    for old, new in zip(before, after, strict=True):
        same(
            [one for one in new["routes"] if "default" in one],
            [one for one in old["routes"] if "default" in one],
        )
        for name in old["addresses"]:
            if old["addresses"][name]:
                same(
                    (new["addresses"][name], new["links"][name]),
                    (old["addresses"][name], old["links"][name]),
                )
            elif new["addresses"][name]:
                same(new["links"][name], (9000, True, None))
    given = [
        one
        for node in after
        for some in node["addresses"].values()
        for one in some
        if one.startswith("10.")
    ]
    same(len(set(given)), 2 * sum(len(link.split()) - 1 for link in links))
    same(len({ipaddress.ip_interface(one).network for one in given}), 2 * len(links))
    same(len({next(root(node).rglob("cluster.key")).read_text() for node in nodes()}), 1)

    on(1, "braid up | grep -q 'Nothing was changed'")
    checks = {one["check"]: one["outcome"] for one in doctor()["checks"]}
    same(
        [checks[name] for name in ("packets", "bandwidth", "RDMA", "collective")],
        ["ok", "ok", "skipped", "ok"],
    )
    same(states(), after)
    run(["braid", "down", "--yes"])
    same(states(), before)


for cluster, expected in SHAPES.items():
    tests[f"bare_ports_go_up_and_down [{cluster}]"] = (
        f"{cluster} {BARE}",
        lambda e=expected: from_bare_ports(*e),
    )


def beside_a_switch_called(name, *words):
    """The JSON of a command, during which the first node hears that switch's LLDP."""
    fields = [
        (1, b"\x07sw"),
        (2, b"\x05ether7"),
        (3, b"\0\x78"),
        (5, name.encode()),
        (7, b"\0\4\0\4"),
        (0, b""),
    ]
    body = b"".join(bytes([kind << 1, len(value)]) + value for kind, value in fields)
    # The twin stands in for the switch, and sends to this half alone.
    own = bytes.fromhex(json.loads(on(0, f"ip -j link show {A0}"))[0]["address"].replace(":", ""))
    with (
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as raw,
        subprocess.Popen(["braid", *words, "--json", *reach()], stdout=subprocess.PIPE) as process,
    ):
        raw.bind((A1, 0))
        while process.poll() is None:
            with contextlib.suppress(OSError):  # `up` may have the device down for a moment
                raw.send(own + b"\2\0\0\0\0\1\x88\xcc" + body)
            time.sleep(0.02)
        same(process.returncode, 0)
        return json.load(process.stdout)


@lab("switch:2")
def a_node_s_leaf_switch_reaches_its_ranks():
    def leaves():
        job = ["--", "sh", "-c", 'echo "leaf $RANK ${BRAID_LEAF-none}."']
        return sorted(re.findall(r"leaf \d (.*)", run(["braid", "run", *reach(), *job]).stdout))

    braid("up --yes --no-persist")
    beside_a_switch_called("a $leaf", "up", "--yes", "--no-persist", "--listen", "1")
    same(leaves(), ["a $leaf.", "none."])
    beside_a_switch_called("overheard", "up", "--yes", "--no-persist")
    same(leaves(), ["a $leaf.", "none."])


@lab("switch:2")
def a_switch_is_named_by_its_lldp():
    link = beside_a_switch_called("core", "map")["links"][0]
    same((link["kind"], link["name"], link["ends"][0]["switch_port"]), ("switch", "core", "ether7"))


@lab("ring:3 --addresses none")
def cables_are_found_with_no_right_to_raw_sockets():
    rsh = f"setpriv --bounding-set -net_raw {RSH}"
    found = json.loads(run(["braid", "map", "--json", *reach(), "--rsh", rsh]).stdout)
    same(links_of(found), ["unknown 0.0 1.1", "unknown 0.1 2.0", "unknown 1.0 2.1"])


@lab("ring:3", "switch:3 --addresses planes --mtu 1500")
def a_network_that_fits_is_adopted():
    before = [{**one, "files": None} for one in states()]
    braid("up --yes", says="is kept as it is")
    same([{**one, "files": None} for one in states()], before)


@lab("ring:3 --addresses planes", "pair --addresses link-local", "pair --mtu 1.0.1=1500")
def a_network_that_does_not_fit_is_mended_and_restored():
    on(1, f"ip route add default dev {A1} metric 900")
    before = states()
    braid("up --yes", says="The fabric is up")
    doctor(flags="--passive")
    braid("down --yes")
    same(states(), before)


@lab("pair --addresses none")
def the_plan_keeps_clear_of_what_any_node_uses():
    on(0, "ip route add 172.30.0.0/24 dev enP7s7 table 52")
    on(1, "ip route add 10.0.0.0/8 via 192.168.0.1; ip address add 172.30.1.7/24 dev lo")
    braid("up --yes")
    same([addresses(1)[name] for name in (A0, A1)], [["172.30.2.2/24"], ["172.30.3.2/24"]])


@lab(f"ring:4 {BARE}")
def routes_join_opposite_nodes_until_they_are_taken_away():
    before = states()
    done = braid(
        "up --yes --routes --json", says="route via 10.207.2.4 to 10.207.8.4/32 10.207.6.4"
    )
    own = json.loads(done.stdout)["nodes"][2]["address"]
    on(2, "ip link set enP7s7 down")
    # Gloo listens on the first address of the device that it is given.
    first = [on(2, f"ip -4 -brief address show {name}").split()[2][:-3] for name in HALVES]
    listen = "import socket; s = socket.create_server(('', 7000)); print(flush=True); "
    listen += "[s.accept()[0].send(b'hi') for _ in range(10)]"
    with subprocess.Popen(
        ["braid", "lab", "exec", "node2", f'python3 -c "{listen}"'], stdout=subprocess.PIPE
    ) as server:
        server.stdout.readline()
        try:
            for address in own, *first:
                for source in "", addresses(0)[B1][0][:-3]:
                    same(socket.create_connection((address, 7000), 30, (source, 0)).recv(2), b"hi")
        finally:
            server.terminate()
    on(2, "ip link set enP7s7 up; ip route add default via 192.168.0.1 metric 100 proto static")
    braid("up", says="Nothing was changed")
    on(1, f"ip route del {own}")
    doctor(f"changed-since-up node1 {A0}", flags="--passive")
    braid("up --yes --no-routes")
    assert own not in on(0, "ip route") + on(2, "ip address")
    same(on(1, f"cat /proc/sys/net/ipv4/conf/{A0}/forwarding"), "0\n")
    braid("down --yes")
    same(states(), before)


@lab("chain:3")
def routes_keep_clear_of_a_far_nodes_networks_and_name_a_node_that_does_not_forward():
    taken = addresses(0)[A0][0]
    on(2, f"ip route add {ipaddress.ip_interface(taken).network} dev enP7s7")
    # An end that drops what comes in is no fault of the node between.
    chain = "add chain inet t c { type filter hook input priority 0; }"
    on(2, f"nft 'add table inet t; {chain}; add rule inet t c ip ttl 63 drop'")
    said = braid("up --yes --routes", status=1, says="node2 has a firewall (nftables)").stderr
    assert "does not forward" not in said, said
    on(2, "nft delete table inet t")
    chain = "add chain inet t c { type filter hook forward priority 0; policy drop; }"
    on(1, f"nft 'add table inet t; {chain}'")
    said = braid("up --yes --routes", status=1, says="a node between does not forward").stderr
    on(1, re.search(r"on node1: sudo (nft .* saddr {(.*)} ip daddr {\2} accept')", said)[1])
    braid("up --yes --routes")
    assert taken not in addresses(0)[A0]
    braid("up", says="Nothing was changed")


@lab("ring:2 --twin-arp --addresses 24")
def an_adopted_half_that_is_changed_and_then_uncabled_gets_its_own_arp_back():
    braid("up --yes")
    braid("up --yes --mtu 4000")
    run(["braid", "lab", "cut", "0.0"])
    braid("up --yes")
    braid("down --yes")
    same(on(0, f"cat /proc/sys/net/ipv4/conf/{A0}/arp_ignore"), "0\n")


@lab("0.0-s0,1.0-s0,2.0-s0,0.1-1.1 --addresses none")
def recabling_plans_afresh_and_keeps_the_first_journal():
    before = states()
    run(["braid", "lab", "cut", "0.0"])
    run(["braid", "lab", "cut", "1.0"])
    braid("up --yes", "node0,node1", says="a pair")
    for verb, where in ("cut", "0.1"), ("mend", "0.0"), ("mend", "1.0"):
        run(["braid", "lab", verb, where])
    braid("up --yes", says="3 nodes on a switch")
    assert addresses(2)[A1] and not addresses(0)[B0]
    doctor(flags="--passive")
    braid("down --yes")
    same(states(), before)


@lab("pair --addresses none")
def nothing_changes_without_a_yes():
    before = states()
    braid("up", status=2, says="give --yes")
    braid("up", input="n\n", status=1, says="nothing was changed")
    same(states(), before)
    braid("up", input="y\n")
    after = states()
    braid("down", input="no\n", status=1)
    braid("down --dry-run", says="-> no address")
    same(states(), after)


@lab("0.0-1.0,2.0-3.0")
def nodes_that_no_cable_joins_are_refused():
    braid("up --yes", status=1, says="no cable leads from node0 to node2")
    braid("up --yes", "node0,0", status=1, says="node0 and 0 are the same machine")


@lab("ring:3 --addresses none")
def down_can_skip_a_missing_node():
    before = states()
    braid("up --yes")
    braid("down --yes", "node0,node1,node9", status=1, says="--skip-missing")
    assert addresses(0)[A0]
    braid("down --yes --skip-missing", "node0,node1,node9", says="Run this again")
    assert addresses(2)[A0] and not addresses(0)[A0]
    run(["braid", "down", "--yes"])
    same(states(), before)


@lab("pair --addresses none")
def a_journal_of_another_format_is_left_alone():
    braid("up --yes")
    journal = next(root(1).rglob("journal*.json"))
    journal.write_text(journal.read_text().replace('"format": 1', '"format": 3'))
    after = states()
    for command in "up --yes", "down --yes":
        braid(command, status=1, says="has format 3, and this braid reads formats 1 and 2")
    same(states(), after)


@lab("pair --rate 100M")
def a_running_job_holds_up_and_down_back_and_the_doctor_passive():
    with a_job_on(1):
        for command in "up --yes", "down --yes":
            braid(command, status=1, says="a job is running, python3")
        skipped = [
            one["check"] for one in doctor()["checks"] if "a job is running" in (one["note"] or "")
        ]
        same(skipped, ["packets", "firewall", "bandwidth", "collective"])
        assert doctor(flags="--force")["measurements"]
        braid("up --yes --force")


@lab("pair --addresses none")
def a_port_that_carries_the_login_is_left_alone():
    """A macvlan stands in for a VLAN, which not every kernel has."""
    on(1, f"ip link add link {A0} name upper up type macvlan")
    on(1, "ip address add 172.30.0.2/24 dev upper")
    export(1, SSH_CONNECTION="172.30.0.1 5000 172.30.0.2 22")
    before = states()
    braid("up --yes", status=1, says=f"node1 is reached at 172.30.0.2, on {A0}")
    same(states(), before)
    on(1, "ip route add default via 172.30.0.1")
    braid("up --yes")
    assert addresses(1)[A1]
    same(addresses(1)[A0], [])


def entries_of(node, name):
    """The device's addresses and routes with all their attributes, and apart, their lifetimes."""
    text = on(
        node,
        f"ip -4 address show {name}; ip -6 address show {name} scope global; "
        f"ip -d -4 route show dev {name}; ip -d -6 route show default dev {name}",
    ).replace(" tentative", "")
    return re.sub(r"\d+sec", "", text), [int(one) for one in re.findall(r"(\d+)sec", text)]


def lease(node, name, address, seconds):
    """As NetworkManager sets one."""
    on(
        node,
        f"ip address add {address}/24 dev {name} noprefixroute valid_lft {seconds} "
        f"preferred_lft {seconds} && ip route add 172.20.0.0/24 dev {name} proto kernel "
        f"src {address} metric 101 && "
        f"ip route add 172.21.0.0/16 via 172.20.0.254 proto dhcp src {address}",
    )


@lab("pair --addresses none")
def leases_and_every_attribute_of_addresses_and_routes_come_back():
    lease(1, A0, "172.20.0.2", 3000)
    on(
        1,
        f"set -e; ip route add 172.22.0.0/16 via 172.20.0.254 mtu 1400; "
        f"ip route add 172.23.0.0/16 via 172.24.0.1 dev {A0} onlink; "
        f"ip address add 172.25.0.2 peer 172.25.0.1 dev {A0} label {A0}:a scope link metric 7; "
        f"ip route add 172.25.0.1 dev {A0} metric 3; ip address add fd00:7::2/64 dev {A0}; "
        f"ip -6 route add default via fe80::1 dev {A0} proto ra metric 2000 expires 1800",
    )
    before, lives = entries_of(1, A0)
    braid("up --yes --no-persist")
    same(addresses(1)[A0], ["10.207.0.2/24"])
    on(1, f"ip address del fd00:7::2/64 dev {A0}")  # as a manager would
    braid("down --yes")
    after, left = entries_of(1, A0)
    same(after, before)
    assert all(0 < now <= then for now, then in zip(left, lives, strict=True)), left


@lab("pair --addresses none")
def a_lease_that_ran_out_stays_away_and_a_new_one_stays():
    for node in nodes():
        lease(node, A0, f"172.20.0.{node + 1}", 3000)
        on(node, "ip route add 172.22.0.0/16 via 172.20.0.254")
    braid("up --yes --no-persist")
    journal = next(root(0).rglob("journal*.json"))
    journal.write_text(re.sub(r'"time": \d+', '"time": 1', journal.read_text()))
    lease(1, A0, "172.20.0.9", 3000)
    braid("down --yes")
    same((addresses(0)[A0], on(0, f"ip route show dev {A0}")), ([], ""))
    same(addresses(1)[A0], ["172.20.0.9/24"])
    same(on(1, f"ip route show dev {A0}").count("via 172.20.0.254"), 2)


@lab("ring:2")
def an_ipv6_default_route_is_a_fault_or_marks_the_way_in():
    on(1, f"ip -6 route add default via fe80::1 dev {A0} metric 2000")
    doctor(f"default-route node1 {A0}", flags="--passive", says="sudo ip -6 route del ::/0")
    braid("up --yes", says="remove the route to ::/0")
    same(on(1, f"ip -6 route show default dev {A0}"), "")
    braid("down --yes")
    on(1, f"ip address add fd00:7::2/64 dev {A0} nodad")
    export(1, SSH_CONNECTION="fd00:7::1 5000 fd00:7::2 22")
    before = entries_of(1, A0)
    assert "via fe80::1" in before[0]
    braid("up --yes --mtu 4000")
    same(entries_of(1, A0), before)


@lab("ring:3 --decoys=wifi,docker")
def without_libmnl_map_and_the_doctor_work_and_up_names_the_package():
    expected = links_of(json.loads(braid("map --json").stdout))
    export(1, LD_LIBRARY_PATH=plant(1, "/lib/libmnl.so.0", "").parent)
    same(links_of(json.loads(braid("map --json").stdout)), expected)
    doctor(flags="--passive")
    before = states()
    braid("up --yes --mtu 4000", status=1, says="install the package libmnl0")
    same(states(), before)


main()
