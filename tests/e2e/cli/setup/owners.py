"""What `up` and `down` do to what an owner already has. tests/nodes/setup.py has the real managers
and sshd."""

import json
import os
import subprocess

from lab import (
    A0,
    A1,
    SCRATCH,
    addresses,
    braid,
    export,
    lab,
    main,
    nodes,
    on,
    root,
    run,
    same,
    states,
)

START, END = "# Added by `braid up`, from here\n", "# to here. `braid down` removes it.\n"
HOME = SCRATCH / "home"
FILES = ("authorized_keys", "known_hosts", "config")


def ask(*requests):
    """Gives requests to an agent whose user has HOME."""
    texts = [json.dumps(request) for request in requests]
    settings = {key: value for key, value in os.environ.items() if not key.startswith("BRAID_")}
    with subprocess.Popen(
        ["braid", "node"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=settings | {"HOME": str(HOME)},
    ) as agent:
        for text in texts:
            agent.stdin.write(f"\036braidQ{0:08x}{len(text):08x}{text}\n")
            agent.stdin.flush()
            reply = agent.stdout.readline()
            assert '"error"' not in reply, reply


def trust(*numbers):
    peers = [
        {
            "name": "",
            "address": "",
            "port": 22,
            "names": [f"n{n}", f"192.0.2.{n}", f"10.207.0.{n}"],
            "host_keys": [f"ssh-ed25519 HOST{n}"],
            "public_key": f"ssh-ed25519 USER{n}",
        }
        for n in numbers
    ]
    ask({"do": "trust", "cluster_key": "key", "peers": peers, "dry": False}, {"do": "commit"})


def forget_the_blocks():
    """Release 0.1.0's journal had no copy of them."""
    path = next(HOME.rglob("keys*.json"))
    journal = json.loads(path.read_text())
    del journal["blocks"]
    path.write_text(json.dumps(journal))


THEIRS = {
    "authorized_keys": "ssh-ed25519 MINE me@laptop\n",
    "known_hosts": "github.com,192.0.2.99 ssh-ed25519 THEIRS\n",
    "config": "Host github\n    IdentityFile ~/.ssh/id_ed25519\n    Port 443\n",
}
EDITS = {
    "pasted at the start": lambda text, line: text.replace(START, START + line),
    "pasted at the end": lambda text, line: text.replace(END, line + END),
    "the end is gone": lambda text, line: text.replace(END, "") + line,
    "with CRLF": lambda text, line: text.replace("\n", "\r\n") + line,
    "the start is gone": lambda text, line: line + text.replace(START, ""),
}


def down():
    ask({"do": "roll-back", "wholly": True, "user": True, "dry": False, "force": False})


@lab("pair")
def only_the_lines_that_braid_wrote_are_removed():
    paths = [HOME / ".ssh" / name for name in FILES]
    cases = [(name, old, again) for name in EDITS for old in (False, True) for again in (0, 1)]
    for case in cases:
        name, old, again = case
        if old and name == "the start is gone":
            continue  # nothing then says which lines are Braid's
        trust(1, 2, 3)
        if old:
            forget_the_blocks()
        for path in paths:
            path.write_text(EDITS[name](path.read_text(), THEIRS[path.name]))
        if again:
            trust(1, 2)
            for path in paths:
                text = path.read_text()
                assert THEIRS[path.name] in text and text.count(START) == 1, (case, text)
                assert "USER3" not in text and "n3" not in text, (case, text)
        down()
        same((case, [path.read_text() for path in paths]), (case, list(THEIRS.values())))
        for path in paths:
            path.unlink()


@lab("pair")
def an_option_of_the_users_keeps_its_host_and_a_key_may_be_called_braid():
    config, keys = HOME / ".ssh/config", HOME / ".ssh/authorized_keys"
    trust(1, 2)
    text = config.read_text().replace("Host n2", "    User one\nHost n2") + "    User two\n"
    config.write_text(text)
    keys.write_text(keys.read_text().replace(END, "ssh-ed25519 OTHER braid\n" + END))
    trust(1, 2, 3)
    for host, user in ("n1", "one"), ("n2", "two"), ("n3", "root"):
        run(["ssh", "-G", "-F", config, host], says=f"user {user}\n")
    # As a manager of dotfiles does.
    config.symlink_to(config.rename(HOME / "dotfile"))
    down()
    same(
        (HOME / "dotfile").read_text(),
        "Host n1 192.0.2.1 10.207.0.1\n    User one\nHost n2 192.0.2.2 10.207.0.2\n    User two\n",
    )
    assert config.is_symlink()
    same(keys.read_text(), "ssh-ed25519 OTHER braid\n")


@lab("pair --twin-arp --addresses 24")
def the_network_of_nvidias_guide_is_adopted_and_its_twins_are_silenced():
    far, twin = addresses(1)[A0][0][:-3], json.loads(on(1, f"ip -j link show {A1}"))[0]["address"]
    before = states()
    on(0, f"ip neighbour replace {far} dev {A0} lladdr {twin} nud reachable")
    said = braid("up --yes", says="is kept as it is").stdout
    assert "arp_ignore=1 on" in said, said
    assert twin not in on(0, f"ip neighbour show {far} dev {A0}")
    for node in nodes():
        same(addresses(node), before[node]["addresses"])
        same(on(node, f"cd /proc/sys/net/ipv4/conf; cat {A0}/arp_ignore {A1}/arp_ignore"), "1\n1\n")
        assert f"{A1}/arp_ignore = 1" in next(root(node).glob("etc/sysctl.d/*")).read_text()
    braid("up", says="Nothing was changed")
    # The addresses are the owner's, so `down` leaves them as it finds them.
    on(1, f"ip address add 172.20.0.2/24 dev {A0}")
    braid("down --yes", says="arp_ignore=0 on")
    on(1, f"ip address del 172.20.0.2/24 dev {A0}")
    same(states(), before)


def cluster_of(node):
    path = root(node) / "var/lib/braid/cluster.json"
    return [one["host"] for one in json.loads(path.read_text())["nodes"]] if path.exists() else None


def key_of(node):
    return next(root(node).rglob("cluster.key")).read_text()


@lab("ring:4 --addresses none")
def a_retired_node_leaves_a_cluster_with_a_new_key_and_new_routes():
    before = states()
    braid("up --yes --routes")
    old, after = key_of(0), states()
    braid("down --dry-run", "node3", says="These nodes stay a cluster")
    same(states(), after)
    done = braid("down --yes --json", "3", says="The cluster is now node0, node1, node2,")
    same([node["name"] for node in json.loads(done.stdout)["remaining"]], cluster_of(0))
    same(states()[3], before[3])
    same([cluster_of(node) for node in nodes()], [["node0", "node1", "node2"]] * 3 + [None])
    assert key_of(0) == key_of(1) == key_of(2) != old
    assert ".4 " not in "".join(line for line in states()[0]["routes"] if " via 10." in line)
    braid("down --yes", "node3", says="nothing to restore")
    same(cluster_of(0), ["node0", "node1", "node2"])

    # This machine is one of those that leave.
    old = key_of(2)
    braid("down --yes", "node0,node1", says="The cluster is now node2,")
    same([cluster_of(node) for node in nodes()], [None, None, ["node2"], None])
    assert key_of(2) != old
    braid("down --yes", "node2")
    same(states(), before)


@lab("switch:3 --addresses none")
def a_node_that_is_off_can_be_retired_and_restored_later():
    before = states()
    braid("up --yes")
    old = key_of(0)
    (root(2) / "profile").write_text("exit 255\n")
    braid("down --yes", "node2", status=1, says="--skip-missing")
    braid("down --yes", "node1", status=1, says="the nodes that stay need new keys")
    same(key_of(0), old)
    braid("down --yes --skip-missing", "node2", says="The cluster is now node0, node1,")
    new = key_of(0)
    assert key_of(1) == new != old
    (root(2) / "profile").unlink()
    braid("down --yes", "node2", says="Every node is as")
    same((states()[2], cluster_of(0), key_of(0)), (before[2], ["node0", "node1"], new))


@lab("pair --addresses none")
def down_does_not_cut_the_link_that_it_came_by():
    on(1, f"ip link set {A0} down")
    braid("up --yes")
    after = addresses(1)
    local = json.loads(on(1, f"ip -j -6 address show {A0}"))[0]["addr_info"][0]["local"]
    for address in after[A0][0][:-3], f"{local}%{A0}":
        export(1, SSH_CONNECTION=f"10.207.0.1 5000 {address} 22")
        said = braid("down --yes", status=1, says=f"on {A0}, which would lose that address").stderr
        assert f"braid down --hosts node0,{after['enP7s7'][0][:-3]}" in said, said
        same(addresses(1), after)


@lab("pair")
def a_mistyped_name_after_without_is_refused():
    braid("up --without linger,dokcer", status=2, says="and not 'dokcer'")


main()
