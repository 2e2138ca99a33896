"""Lists of hosts as people write them, and what becomes of odd names and missing nodes."""

import json
import shlex
import xml.etree.ElementTree as xml

from lab import A0, PATIENCE, RSH, SCRATCH, braid, lab, main, on, plant, root, run, same


def hosts_in(content, status=1, says=""):
    """What --rsh is called with. It reaches nothing."""
    (SCRATCH / "hosts").write_bytes(content if isinstance(content, bytes) else content.encode())
    log = SCRATCH / "called"
    log.write_text("")
    rsh = f"""sh -c 'printf "%s\\n" "$0" >>{log}; exit 255'"""
    run(["braid", "map", "--hostfile", SCRATCH / "hosts", "--rsh", rsh], status, says)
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
    ]:
        same(hosts_in(text), ["a", "b"])
    same(
        hosts_in("me@a:2\nb user=you\nfe80::1%eth0 slots=1\nme@[2001:db8::1]:2\n::1\n"),
        ["::1", "fe80::1%eth0", "me@2001:db8::1", "me@a", "you@b"],
    )


@lab("pair")
def what_is_ambiguous_is_refused_with_its_line():
    for text, says in [
        ("a\n10.0.0.2 b\n", "hosts:2: 'b' follows the host '10.0.0.2'"),
        ("a:2222\n", "hosts:1: '2222' is not a number of ranks"),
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


main()
