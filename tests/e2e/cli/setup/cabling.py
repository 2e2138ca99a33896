"""`top` and `doctor` hold the cables against those that `up` saw, and blame no node for one."""

import json
import re
import subprocess

from lab import A0, A1, B0, B1, LAB, braid, doctor, lab, main, on, reach, run, same, wait_until


def top():
    """Its problems, and the halves that are not up."""
    done = braid("top --json", status=None)
    view = json.loads(done.stdout)
    same(done.returncode, view["degraded"])
    down = [
        f"{node['name']} {half['device']}"
        for node in view["nodes"]
        for half in node["halves"]
        if not half["up"]
    ]
    return "\n".join(view["problems"]), sorted(down)


def port(node, number):
    return sorted(f"node{node} {name}" for name in ((B0, B1) if number else (A0, A1)))


@lab("ring:3")
def a_pulled_cable_is_down_at_both_ends_until_it_is_back():
    braid("up --yes")
    run(["braid", "lab", "cut", "1.0"])
    problems, down = top()
    same(down, port(1, 0) + port(2, 1))
    assert f"node1: {A0} has no link; `braid up` saw it cabled to node2 port 1" in problems
    metrics = braid("top --prometheus").stdout
    same(sorted(re.findall(r"braid_half_up\{.*\} (\d)", metrics)), ["0"] * 4 + ["1"] * 8)
    # The far end need not be among the nodes that are looked at.
    doctor(f"no-carrier node1 {A0}", flags="--passive", hosts="node0,node1", says="node2 port 1")
    run(["braid", "lab", "mend", "1.0"])
    same(top(), ("", []))


@lab("ring:3")
def cables_that_have_changed_ports_are_named_though_all_have_links():
    braid("up --yes")
    own = json.loads(on(1, "ip -j -4 address"))
    run(["braid", "lab", "cut", "1"])
    for a, b in (A0, B0), (A1, B1):
        moves = (a, "spare"), (b, a), ("spare", b)
        on(1, "; ".join(f"ip l set {x} down; ip l set {x} name {y} up" for x, y in moves))
    for device in own:
        name, (address,) = device["ifname"], device["addr_info"]
        if name in (A0, A1, B0, B1):
            on(1, f"ip -4 address flush dev {name}")
            on(1, f"ip address add {address['local']}/{address['prefixlen']} dev {name}")
    run(["braid", "lab", "mend", "1"])
    problems, down = top()
    same(down, port(0, 0) + sorted(port(1, 0) + port(1, 1)) + port(2, 1))
    assert f"node1: {A0} has a link, but no answer from node2 port 1" in problems
    doctor(
        f"cable-moved node0 {A0}",
        says="node0 port 0 is cabled to node1 port 0, and `braid up` saw it cabled to node1 port 1",
    )


@lab("pair")
def a_device_that_has_left_the_bus_is_still_listed():
    """A lab's node cannot lose a device, so the cluster file gains one."""
    braid("up --yes")
    for file in LAB.rglob("cluster.json"):
        cluster = json.loads(file.read_text())
        halves = cluster["nodes"][1]["halves"]
        halves.append(halves[0] | {"name": "lost0"})
        file.write_text(json.dumps(cluster))
    same(top(), ("node1: lost0 is gone; `braid up` saw it cabled to node0 port 0", ["node1 lost0"]))
    doctor("no-nic node1", flags="--passive", says="lost0 is gone")


@lab("pair")
def a_cluster_file_with_no_cabling_still_shows_a_lost_link():
    """Release 0.1.0 wrote such files. The ports that never had a cable are no problem."""
    braid("up --yes")
    for file in LAB.rglob("cluster.json"):
        file.write_text('{"format": 1, "nodes": [{"host": "node0"}, {"host": "node1"}]}')
    same(top(), ("", []))
    run(["braid", "lab", "cut", "0.0"])
    on(1, f"ip -4 address flush dev {A0}")  # as NetworkManager does
    problems, down = top()
    same(down, port(0, 0) + port(1, 0))
    assert f"node1: {A0} has lost its link" in problems


@lab("ring:3 --rate 1.0=20M")
def a_slow_cable_is_time_spent_moving_data_and_names_no_node():
    bench = ["braid", "bench", "all_reduce", "--sizes=64K", "--iters=1000000"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    views = []

    def is_measured():
        views.append(json.loads(braid("top --json", status=None).stdout))
        ranks = [rank for comm in views[-1]["communicators"] for rank in comm["ranks"]]
        return len(ranks) == 3 and all((rank["moving"] or 0) > 0.8 for rank in ranks)

    with subprocess.Popen(["braid", "run", *reach(), "--", *bench], **quiet) as job:
        try:
            wait_until(is_measured)
        finally:
            job.terminate()
    same((views[-1]["slow_nodes"], views[-1]["communicators"][0]["straggler"]), ([], None))


main()
