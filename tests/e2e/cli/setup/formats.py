"""The stored formats. Release 0.1.0 wrote the files in format-1/ on node 0 of a lab's pair, in
`braid up --routes`, and the uncommitted journal halfway through a later `braid up --mtu 4000`.
Never write them again with a newer build."""

import base64
import json
from pathlib import Path

from lab import A0, addresses, braid, lab, main, on, plant, root, run, same, states

SAMPLES = Path(__file__).parent / "format-1"
PAIR = "pair --addresses none --mtu 1500"


def sample(name):
    return (SAMPLES / f"{name}.json").read_text()


def plant_journal(kind, text):
    mac = json.loads(on(0, f"ip -j link show {A0}"))[0]["address"]
    return plant(0, f"/var/lib/braid/{kind}-{mac}.json", text, 0o600)


@lab(PAIR)
def down_restores_by_the_journals_of_format_1():
    before = json.loads(sample("journal"))["before"]
    journals = [plant_journal(kind, sample(kind)) for kind in ("journal", "keys")]
    ours = [
        plant(0, path, "ours")
        for path in ("/etc/netplan/90-braid.yaml", "/root/.config/braid/cluster.key")
    ]
    plant(0, "/bin/systemctl", "#!/bin/sh\nexit 3\n", 0o755)
    plant(0, "/bin/netplan", "#!/bin/sh\n", 0o755)
    on(0, f"ip address add 10.207.0.1/24 dev {A0}; ip link set {A0} mtu 9000")
    done = braid("down --yes --force --json")
    same(json.loads(done.stdout)["nodes"][0]["devices"], before["devices"])
    old = root(0) / "etc/netplan/40-cx7.yaml"
    same(old.read_bytes(), base64.b64decode(before["files"][str(old)]["bytes"]))
    same(old.stat().st_mode & 0o777, 0o640)
    same(addresses(0)[A0], ["10.9.0.1/24"])
    assert "via 10.9.0.254 mtu 1400" in on(0, f"ip route show dev {A0}")
    assert "fd00:7::2/64" in on(0, f"ip address show {A0}")
    assert not any(path.exists() for path in journals + ours)


@lab(PAIR)
def a_journal_of_format_1_is_written_back_whole():
    """To undo the uncommitted change is to write the journal that came before it."""
    journal = plant_journal("journal", sample("journal-uncommitted"))
    plant(0, "/bin/systemctl", "#!/bin/sh\nexit 3\n", 0o755)
    plant(0, "/bin/netplan", "#!/bin/sh\n", 0o755)
    braid("up --force", input="y\nn\n", status=1, says="nothing more was changed")
    same(json.loads(journal.read_text()), json.loads(sample("journal")))


@lab(PAIR)
def the_cluster_file_of_format_1_is_read_and_written_alike():
    plant(0, "/var/lib/braid/cluster.json", sample("cluster"))
    run(["braid", "up", "--yes", "--routes"])
    written = json.loads((root(1) / "var/lib/braid/cluster.json").read_text())
    for index, node in enumerate(written["nodes"]):
        same(node.pop("identity")["hostname"], f"node{index}")
        same([half["segment"] for half in node.pop("halves")][:2], [1, 1])
        del node["addresses"]
    same(json.dumps(written, indent=2) + "\n", sample("cluster"))
    journal = next(root(0).rglob("journal*.json"))
    same(json.loads(journal.read_text())["plan"], json.loads(sample("journal"))["plan"])


@lab(PAIR)
def a_damaged_file_is_refused_with_its_field():
    for old, new, says in [
        ('"mtu": 1500,', "", f"before.devices.{A0}.mtu is missing"),
        ('"mode": 416', '"mode": "rw"', "40-cx7.yaml.mode is not an integer"),
        ('"10.207.2.1/32"', "7", f"plan.devices.{A0}.addresses[1] is not a string"),
    ]:
        journal = plant_journal("journal", sample("journal").replace(old, new))
        before = states()
        for command in "up --yes", "down --yes --force":
            said = braid(command, status=1, says=f"node0: {journal} is damaged: ").stderr
            assert says in said, said
        same(states(), before)
    for old, new, says in [
        ('"host": "node1"', '"name": "node1"', "nodes[1].host is missing"),
        ('"port": 0', '"port": 65558', "nodes[0].port is not from 0 to 65535"),
    ]:
        file = plant(0, "/var/lib/braid/cluster.json", sample("cluster").replace(old, new))
        run(["braid", "map"], 1, f"cannot use {file}: {says}")


main()
