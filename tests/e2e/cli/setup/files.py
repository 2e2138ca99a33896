"""How up and down treat netplan's and NetworkManager's files. The managers here are stand-ins that
only set the addresses in Braid's own files; tests/nodes has the real ones."""

import json

from lab import (
    A0,
    A1,
    B0,
    addresses,
    braid,
    doctor,
    lab,
    main,
    nodes,
    on,
    plant,
    root,
    same,
    states,
)

# It makes networkd's files from those in $BRAID_ROOT/made.
NETPLAN = r"""#!/bin/sh
cd "$BRAID_ROOT"
echo "netplan $1" >>"$BRAID_ROOT.calls"
[ ! -e refuse ] || [ ! -e etc/netplan/90-braid.yaml ] ||
    { echo 'Error in network definition' >&2; exit 1; }
[ ! -d made ] || { rm run/systemd/network/*; cp made/* run/systemd/network; }
"""
SYSTEMCTL = """#!/bin/sh
[ "$1" = is-active ] && [ ! -e "$BRAID_ROOT/stopped" ]
"""
NETWORKCTL = r"""#!/bin/sh
echo "networkctl $*" >>"$BRAID_ROOT.calls"
[ "$1" = reload ] && [ -e "$BRAID_ROOT/etc/netplan/90-braid.yaml" ] || exit 0
[ ! -e "$BRAID_ROOT/meanwhile" ] || . "$BRAID_ROOT/meanwhile"
awk -F'"' '/^    "/ {sub(/00-braid-/, "", $2); device = $2}
    /addresses:/ {print "address replace", $2, "dev", device}' \
    "$BRAID_ROOT/etc/netplan/90-braid.yaml" | ip -batch -
"""
NMCLI = r"""#!/bin/sh
for name; do :; done
[ "$name" = reload ] || ip address replace dev "${name#braid-}" "$(sed -n 's/^address1=//p' \
    "$BRAID_ROOT/etc/NetworkManager/system-connections/$name.nmconnection")"
"""
OLD = "/etc/netplan/40-cx7.yaml"
STYLES = [
    f"network:\n  version: 2\n  ethernets:\n    {A0}:\n      addresses:\n"
    "        - 10.9.0.1/24\n    enP7s7:\n      dhcp4: true\n",
    f"{{network: {{ethernets: {{'{A0}': {{addresses: [10.9.0.1/24]}}, enP7s7: {{dhcp4: yes}}}}}}}}",
    f'\ufeff---\r\n# mine\r\nnetwork:\r\n    ethernets:\r\n        ? "{A0}"\r\n'
    "        : &usual {dhcp4: true}\r\n        enP7s7: *usual\r\n...\r\n",
    json.dumps(
        {
            "network": {
                "ethernets": {"cx": {"match": {"name": "en*f0np0"}}, "enP7s7": {"dhcp4": True}}
            }
        }
    ),
    f"network:\n ethernets:\n  {A0}: {{}}\n  {A1}: {{}}\n  enP7s7: {{dhcp4: true}}\n"
    f" bonds:\n  bond0:\n   interfaces: [{A0}, {A1}]\n"
    "   addresses: [10.9.0.1/24]\n vlans:\n  v7: {id: 7, link: bond0}\n",
]


def install_netplan():
    for node in nodes():
        plant(node, "/bin/netplan", NETPLAN, 0o755)
        plant(node, "/bin/systemctl", SYSTEMCTL, 0o755)
        plant(node, "/bin/networkctl", NETWORKCTL, 0o755)
        plant(node, "/etc/netplan/01-renderer.yaml", "network: {renderer: networkd}\n")


@lab("pair --addresses none")
def old_fragments_in_any_style_are_retired_and_restored_byte_for_byte():
    install_netplan()
    for style in STYLES:
        shared = plant(0, OLD, style, 0o640)
        alone = plant(
            1, OLD, f"network:\n  version: 2\n  ethernets:\n    {A0}:\n      link-local: [ ipv4 ]"
        )
        before = states()
        said = braid("up --yes", says=f"edit    {shared}").stdout
        same("retire  bond0," in said and "retire  v7," in said, "bond0" in style)
        left = shared.read_text()
        assert "enP7s7" in left and "dhcp4" in left and not alone.exists(), left
        assert not any(word in left for word in ("np0", "10.9.0.1", "bond0", "v7")), left
        same((root(0) / "etc/netplan/90-braid.yaml").stat().st_mode & 0o777, 0o600)
        doctor(flags="--passive")
        braid("up", says="Nothing was changed")
        braid("down --yes")
        same(states(), before)


@lab("pair --addresses none")
def a_pattern_that_covers_management_too_stays():
    install_netplan()
    broad = plant(0, OLD, "network: {ethernets: {all: {match: {name: 'en*'}, dhcp4: true}}}")
    text = broad.read_text()
    plant(1, OLD, "network: {wifis: {wlan0: {addresses: [10.207.0.9/24]}}}")
    braid("up --yes")
    same((broad.read_text(), addresses(0)[A0]), (text, ["10.207.1.1/24"]))
    assert f'"00-braid-{A0}"' in (root(0) / "etc/netplan/90-braid.yaml").read_text()


@lab("pair --addresses none")
def a_file_that_cannot_be_understood_stops_up_with_its_line():
    install_netplan()
    bomb = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(30))
    for text, says in [
        ("network:\n  ethernets:\n\tx: {}\n", "40-cx7.yaml:3: found character"),
        (
            f"network:\n  ethernets:\n    {A0}: {{mtu: 1}}\n    {A0}: {{mtu: 2}}\n",
            f"40-cx7.yaml:4: '{A0}' is given twice",
        ),
        (
            f"network:\n  ethernets: {{{A0}: {{}}, enP7s7: {{}}}}\n"
            f"  bridges:\n    br0: {{interfaces: [{A0}, enP7s7]}}\n",
            "40-cx7.yaml:4: br0 joins",
        ),
        (bomb, "has over 100000 values"),
    ]:
        plant(1, OLD, text)
        before = states()
        braid("up --yes", status=1, says=says)
        same(states(), before)
    doctor("bad-network-file node1", flags="--passive", advice=["not-joined node1"])


@lab("pair --addresses none")
def a_file_that_the_journal_cannot_name_is_left_alone():
    install_netplan()
    plant(1, "/etc/netplan/40-caf\udce9.yaml", STYLES[0])
    before = states()
    braid("up --yes", status=1, says="which is not UTF-8", errors="replace")
    same(states(), before)


@lab("pair --addresses none")
def a_manager_that_fails_on_one_node_puts_all_back():
    install_netplan()
    plant(0, OLD, STYLES[0])
    plant(1, "/refuse", "")
    before = states()
    said = braid("up --yes", status=1, says="node1: `netplan generate").stderr
    assert "failed: Error in network definition" in said and "every node is as it was" in said, said
    same(states(), before)


def calls(node):
    return set(root(node).with_suffix(".calls").read_text().splitlines())


@lab("ring:3 --addresses none")
def a_manager_that_is_stopped_is_not_started():
    install_netplan()
    for node in 1, 2:
        plant(node, "/stopped", "")
        plant(node, "/run/systemd/netif/state", "")
    for link in json.loads(on(1, "ip -j link")):
        plant(1, f"/run/NetworkManager/devices/{link['ifindex']}", "[device]\nmanaged=true\n")
    masked = plant(2, "/etc/systemd/system/systemd-networkd.service", "")
    masked.unlink()
    masked.symlink_to("/dev/null")
    before = states()
    done = braid("up --yes", says="node1: systemd-networkd is not running")
    assert "It lasts until a reboot" in done.stdout
    assert all(addresses(node)[A0] for node in nodes())
    same([(root(n) / "etc/netplan/90-braid.yaml").exists() for n in nodes()], [True, True, False])
    braid("down --yes")
    same(states(), before)
    same(calls(1), {"netplan generate"})
    assert not any("apply" in call or "enP7s7" in call for call in calls(0)), calls(0)


@lab("pair --addresses none")
def an_edit_for_management_that_was_never_applied_stays_so():
    install_netplan()
    mac = json.loads(on(1, "ip -j link show enP7s7"))[0]["address"]
    files = {  # what networkd has now, and what netplan would make
        "edited": ("Name=enP7s7\nDHCP=yes", "Name=enP7s7\nDHCP=no"),
        "removed": (f"PermanentMACAddress={mac}", None),
        "added": (None, "Name=wl* enP7*"),
        "port": (f"Name={A0}", f"Name={A0}\nAddress=10.207.0.2/24"),
    }
    for name, texts in files.items():
        for folder, text in zip(("/run/systemd/network", "/made"), texts, strict=True):
            if text:
                plant(1, f"{folder}/{name}", text)
    braid("up --yes")
    same(
        {path.name: path.read_text() for path in (root(1) / "run/systemd/network").iterdir()},
        {"edited": files["edited"][0], "removed": files["removed"][0], "port": files["port"][1]},
    )


@lab("pair --addresses none")
def a_management_address_that_drops_for_a_second_is_waited_for():
    install_netplan()
    own = f"{addresses(1)['enP7s7'][0]} dev enP7s7"
    plant(1, "/meanwhile", f"ip address del {own}; (sleep 1; ip address add {own}) >&- 2>&- &")
    braid("up --yes", says="The fabric is up")
    assert addresses(1)["enP7s7"]


@lab("pair --addresses none")
def down_stops_at_a_file_edited_since():
    install_netplan()
    shared = plant(1, OLD, STYLES[0])
    before = states()
    braid("up --yes")
    shared.write_text(shared.read_text() + "# mine\n")
    doctor(flags="--passive", advice=["file-edited node1"])
    after = states()
    braid("down --yes", status=1, says=f"node1: {shared} was edited after")
    same(states(), after)
    braid("down --yes --force")
    same(states(), before)


@lab("pair --addresses none")
def down_names_a_file_that_would_bring_the_addresses_back():
    install_netplan()
    braid("up --yes")
    own = root(1) / "etc/netplan/90-braid.yaml"
    renamed = own.rename(own.with_name("50-fabric.yaml"))
    braid("down --yes", says=f"node1: {renamed}, which `braid up` did not write, gives {A0}")


@lab("pair --addresses none")
def a_later_up_keeps_a_copy_of_what_was_written_since():
    install_netplan()
    fragment = f"network: {{ethernets: {{{A0}: {{link-local: [ipv4]}}}}}}"
    old = plant(1, OLD, fragment)
    braid("up --yes")
    plant(1, OLD, fragment + " # mine")
    braid("up --yes --mtu 4000")
    assert not old.exists()
    same([kept.read_text() for kept in old.parent.glob(f"{old.name}.*~")], [fragment + " # mine"])


@lab("pair --addresses none")
def no_persist_writes_no_file_and_a_later_up_keeps_the_addresses():
    install_netplan()
    braid("up --yes --no-persist", says="It lasts until a reboot")
    first = addresses(1)
    assert not (root(1) / "etc/netplan/90-braid.yaml").exists()
    doctor(f"not-persistent node0 {A0}", flags="--passive")
    braid("up --yes")
    same(addresses(1), first)
    doctor(flags="--passive")


@lab("pair")
def a_network_in_the_owners_files_is_adopted_and_an_old_fragment_is_named():
    install_netplan()
    for node in nodes():
        ports = {name: {"mtu": 9000, "addresses": addresses(node)[name]} for name in (A0, A1)}
        plant(node, "/etc/netplan/99-assistant.yaml", json.dumps({"network": {"ethernets": ports}}))
    braid("up --yes", says="is kept as it is")
    assert not (root(0) / "etc/netplan/90-braid.yaml").exists()
    plant(1, OLD, f"network:\n  ethernets:\n    {B0}:\n      addresses: [10.100.0.9/24]\n")
    doctor(f"old-fragment node1 {A0}", flags="--passive")
    on(1, f"ip address add 10.100.0.9/24 dev {B0}")
    doctor(
        f"overlapping-route node1 {A0}",
        flags="--passive",
        says=f"(which has no carrier), from {root(1)}{OLD}:3",
    )


@lab("pair --addresses none")
def network_manager_gets_profiles_and_loses_the_old_ones():
    folder = "/etc/NetworkManager/system-connections"
    for node in nodes():
        plant(node, "/bin/nmcli", NMCLI, 0o755)
        plant(node, "/bin/systemctl", SYSTEMCTL, 0o755)
        for link in json.loads(on(node, "ip -j link")):
            plant(
                node, f"/run/NetworkManager/devices/{link['ifindex']}", "[device]\nmanaged=true\n"
            )
    mac = json.loads(on(1, f"ip -j link show {A1}"))[0]["address"].upper()
    old = [
        plant(
            1,
            f"{folder}/Wired connection 3.nmconnection",
            f"[connection]\r\ninterface-name = {A0}\r\n",
            0o600,
        ),
        plant(1, f"{folder}/by-address", f"[802-3-ethernet]\nmac-address={mac}\n", 0o600),
    ]
    wifi = plant(
        1,
        f"{folder}/home",
        "[connection]\nid=Our house\ninterface-name=wlP9s9\n[wifi-security]\npsk=hunter2\n",
        0o600,
    )
    before = states()
    braid("up --yes")
    assert wifi.exists() and not any(file.exists() for file in old)
    doctor(flags=f"--passive --report {root(0).parent}/report")
    report = (root(0).parent / "report").read_text()
    key = next(root(0).rglob("cluster.key")).read_text().split()[1]
    assert f"braid-{A0}" in report and not any(
        word in report for word in ("hunter2", "Our house", key)
    )
    stale = plant(
        1,
        f"{folder}/stale",
        f"[connection]\nid=stale\ninterface-name={B0}\n[ipv4]\naddress1=10.207.0.9/24\n",
    )
    doctor(f"old-fragment node1 {A0}", flags="--passive", says=f"take stale out of {stale}")
    stale.unlink()
    braid("down --yes")
    same(states(), before)


main()
