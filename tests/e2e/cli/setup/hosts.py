"""Lists of hosts as people write them, and what becomes of odd names and missing nodes."""

import json
import shlex
import xml.etree.ElementTree as xml

from lab import A0, PATIENCE, RSH, SCRATCH, braid, lab, main, on, plant, root, run, same


def hosts_in(content, status=1, says="", group=""):
    """What --rsh is called with. It reaches nothing."""
    (SCRATCH / "hosts").write_bytes(content if isinstance(content, bytes) else content.encode())
    log = SCRATCH / "called"
    log.write_text("")
    rsh = f"""sh -c 'printf "%s\\n" "$0" >>{log}; exit 255'"""
    run(["braid", "map", "--hostfile", f"{SCRATCH}/hosts{group}", "--rsh", rsh], status, says)
    return sorted(log.read_text().splitlines())


@lab("pair")
def host_files_are_read_in_every_usual_form():
    for text in [
        "a\nb\n",
        "a slots=2 max_slots=4\nb slots = 1 # the second\n",
        "# MPICH\na:4 ifhn=a-fabric\n\n\tb:2\t\n",
        "\ufeffa\r\nb\r\n",
        "a\rb",
        "a\na\nb\u00a0\n",
        "a,b\n",
        "a\r\nb\r\n".encode("utf-16"),
        "a, b\n",
        "; two nodes\na;b\n;;\n",
        "a port=22\nb slots=22\n",
        "[sparks]\na\nb\n",
        "x Ansible_Host=a\nb ansible_user=\n",
        "[sparks] # ours\r\na:22\r\nb slots=2 ; fast\r\n",
    ]:
        same(hosts_in(text), ["a", "b"])
    same(
        hosts_in("me@a:2\nb user=you\nfe80::1%eth0 slots=1\nme@[2001:db8::1]:2\n::1\n"),
        ["::1", "fe80::1%eth0", "me@2001:db8::1", "me@a", "you@b"],
    )


@lab("pair")
def ranges_are_read_as_slurm_and_ansible_write_them():
    same(hosts_in("n[1-2,09-10],m\n"), ["m", "n09", "n1", "n10", "n2"])
    same(hosts_in("me@r[1-2]n[1,3]:2 port=2200\n"), ["me@r1n1", "me@r1n3", "me@r2n1", "me@r2n3"])
    same(hosts_in("[g]\nn[01:05:2].lan\nx[a:b]\n"), ["n01.lan", "n03.lan", "n05.lan", "xa", "xb"])
    braid("map", "node[0-1]", says="The cluster is a pair.")


INVENTORY = """[head]
a ansible_host=10.0.0.1 note="two words"
[workers]
b
c ansible_user=own
[sparks:children]
head
workers
[gpus]
a
b
[workers:vars]
ansible_user = worker
[sparks:vars]
ansible_user=spark
[all:vars]
ansible_user=any
ansible_python_interpreter=/usr/bin/python3
"""


@lab("pair")
def an_ansible_inventory_gives_its_hosts_users_and_ports():
    sparks = ["own@c", "spark@10.0.0.1", "worker@b"]
    same(hosts_in(INVENTORY), sparks)
    mixed = f"{INVENTORY}[storage]\nnas\n"
    same(hosts_in(mixed, 2, "has several groups; give --hostfile"), [])
    same(hosts_in(mixed, 2, "has no host in 'sprks'", group=":sprks"), [])
    same(hosts_in(mixed, group=":sparks"), sparks)
    same(hosts_in(mixed, group=":all"), ["any@nas", *sparks])

    (SCRATCH / "hosts").write_text("[a]\nnode0:2201\nnode1 ansible_port=2202\n[b]\nnode0\nnode1\n")
    reach = ["--hostfile", SCRATCH / "hosts", "--rsh", RSH]
    run(["braid", "up", "--yes", *reach])
    remembered = json.loads((root(0) / "var/lib/braid/cluster.json").read_text())
    same([node["port"] for node in remembered["nodes"]], [2201, 2202])
    same(run(["braid", "run", *reach, "--", "echo", "rank"]).stdout.count("rank"), 2)


@lab("pair")
def what_is_ambiguous_is_refused_with_its_line():
    for text, says in [
        ("a\n10.0.0.2 b\n", "hosts:2: 'b' follows the host '10.0.0.2'"),
        ("a:2222\n", "hosts:1: '2222' is not a number of ranks"),
        ("a:22\n", "hosts:1: 'a:22' would mean 22 ranks, but looks like ssh's port"),
        ("a\n[::1]:222\n", "hosts:2: '[::1]:222' would mean 222 ranks"),
        ("ssh://me@a:22\n", "hosts:1: 'ssh://me@a:22' is a URL"),
        ("all:\n  hosts:\n    a:\n", "hosts:1: 'all:' ends in a colon. YAML is not read"),
        ("a[4-1]\n", "hosts:1: 'a[4-1]' is not a range"),
        ("a[1-99999999999]\n", "is more than 256 hosts"),
        ("NodeName=a[1-4] CPUs=20\n", "hosts:1: 'NodeName=a[1-4]' is not a host"),
        ("[g]\na ansible_port=ssh\n", "hosts:2: 'ssh' is not a port"),
        ("[g]\na b\n", "hosts:2: 'b' is not NAME=VALUE"),
        ("[g]\na ansible_host='{{ ip }}'\n", "hosts:2: Ansible's templates"),
        ("[g:hosts:x]\na\n", "hosts:1: a section is"),
        ("[sparks]\n", "names no host"),
        ("a:2 slots=3\n", "hosts:1: two different numbers"),
        ("\r\nme@a\r\nyou@a\r\n", "hosts:3: 'you@a' was listed before as 'me@a'"),
        ("a slot=2\n", "hosts:1: no setting is called 'slot'"),
        ("-oProxyCommand\n", "hosts:1: '-oProxyCommand' begins with '-'"),
        ("a:b:c\n", "hosts:1: 'a:b:c' is neither"),
        ("# nobody\n", "names no host"),
        (b"a\0b\n", "is not text"),
        ("".join(f"h{i}\n" for i in range(257)), "hosts:257: there are more than 256"),
    ]:
        same(hosts_in(text, 2, says), [])


@lab("pair --addresses none")
def names_stay_text_in_commands_files_and_pictures():
    host, device = f"<a href='x'>&$(touch {SCRATCH}/ran);\\", "x$(id)<&'"
    rsh = SCRATCH / "odd"
    # A shell that stays on node 1, since the lab looks for its halves by their first names.
    on(
        1,
        f"ip link set {A0} down name {shlex.quote(device)} && "
        f"ip link set {shlex.quote(device)} up; "
        f"sleep {PATIENCE} >/dev/null 2>&1 & echo $! >{SCRATCH}/pid",
    )
    plant(1, f"/sys/class/net/{device}/phys_port_name", "p0\n")
    rsh.write_text(
        f'#!/bin/sh\n[ "$1" = node0 ] && exec {RSH} "$@"\n'
        f"export BRAID_ROOT={root(1)} BRAID_STATE_DIR={root(1)}\n"
        f'exec nsenter --net=/proc/$(cat {SCRATCH}/pid)/ns/net sh -c "$2"\n'
    )
    rsh.chmod(0o755)
    reach = ["--hosts", f"node0,{host}", "--rsh", rsh]
    run(["braid", "up", "--yes", *reach], says=device)
    found = json.loads(run(["braid", "map", "--json", "--svg", SCRATCH / "map.svg"]).stdout)
    same(found["nodes"][1]["name"], host)
    texts = "\n".join(one.text or "" for one in xml.parse(SCRATCH / "map.svg").iter())
    assert host in texts and device in texts
    run(["braid", "down", "--yes"], says="Every node is as")
    assert not (SCRATCH / "ran").exists()


@lab("ring:3")
def an_unreachable_node_is_named_and_the_others_are_drawn():
    done = braid("map --json", "node0,node9,node1", status=1, says="node9: unreachable")
    found = json.loads(done.stdout)
    same([bool(node["fault"]) for node in found["nodes"]], [False, True, False])
    same(found["links"][0]["ends"], [{"node": "node0", "port": 0}, {"node": "node1", "port": 1}])
    braid("up --yes", "node0,node9,node1", status=1, says="node9: unreachable")


@lab("pair")
def a_login_that_chatters_does_no_harm():
    plant(1, "/profile", "echo 'Welcome {to} node1'; printf 'no newline'; echo noise >&2\n")
    braid("map", says="The cluster is a pair.")


@lab("pair")
def a_cluster_file_of_another_format_is_refused():
    plant(0, "/var/lib/braid/cluster.json", '{"format": 2, "nodes": [{"host": "node0"}]}')
    run(["braid", "map"], 1, "it has format 2, and this braid reads format 1")


@lab("pair")
def a_mistake_in_the_cluster_file_is_named():
    def plant_node(fields, top=""):
        nodes = f'[{{"host": "node0"}}, {{"host": "node1", {fields}}}]'
        text = f'\ufeff{{"format": 1, "rsh": "{RSH}", {top} "nodes": {nodes}}}'
        plant(0, "/var/lib/braid/cluster.json", text)

    for fields, says in [
        ('"port": "2222"', "nodes[1].port is not an integer"),
        ('"Port": 2222', "nodes[1].Port is no field; did you mean port?"),
        ('"adress": "10.0.0.1"', "nodes[1].adress is no field; did you mean address?"),
        ('"port": 22, "port": 2222', "duplicate object key"),
        ('"leaf": 3', "nodes[1].leaf is not a string"),
        ('"address": "10.0.0.256"', "nodes[1].address is not an address"),
        ('"addresses": "10.0.0.1"', "nodes[1].addresses is not an array"),
        ('"addresses": ["-oX"]', "nodes[1].addresses has one that is not an address"),
        ('"ssh_port": -1', "nodes[1].ssh_port is not from 0 to 65535"),
    ]:
        plant_node(fields)
        run(["braid", "run", "--", "true"], 1, says)
    braid("map", says="warning: cannot use")
    plant_node('"user": "me"', '"comment": "ours",')
    run(["braid", "map"], says="fields that mean nothing to this braid: comment, user")


@lab("ring:3")
def a_remembered_name_that_leads_to_another_node_is_refused():
    braid("up --yes")
    rsh = SCRATCH / "crossed"
    rsh.write_text(f'#!/bin/sh\nexec {RSH} "$(echo "$1" | tr 2 1)" "$2"\n')
    rsh.chmod(0o755)
    done = run(["braid", "run", "--rsh", rsh, "--", "echo", "ran"], 1)
    assert "node2: unreachable: the machine at node2 is node1" in done.stderr, done.stderr
    same(done.stdout, "")


@lab("ring:3")
def map_draws_a_node_once_and_tells_of_others():
    rsh = SCRATCH / "aliased"
    rsh.write_text(f'#!/bin/sh\nexec {RSH} "${{1%.lan}}" "$2"\n')
    rsh.chmod(0o755)
    words = ["braid", "map", "--json", "--hosts", "node0,node1,node0.lan", "--rsh", rsh]
    found = json.loads(run(words, says="node0.lan is node0 again").stdout)
    same([node["name"] for node in found["nodes"]], ["node0", "node1"])
    braid("up --yes", "node0,node1")
    for command in "map", "up":
        said = run(["braid", command], says="`braid up --hosts node0,node1,NEW`").stderr
        assert "other machines answer on node0 port 1, node1 port 0" in said, said


main()
