"""How commands know nodes and reach them, as leases change, the LAN fails and nodes are renewed."""

import json
import re
import signal

from rig import LAN, Case, main, wait_until

FILE = ".config/braid/cluster.json"
KEY = "/etc/ssh/ssh_host_ed25519_key"
LAX = "Host *\n    StrictHostKeyChecking no\n    UserKnownHostsFile /dev/null\n"
NAMES = "braid run --network none -- hostname"
# The real sudo, but with the words of sudo-rs 0.2.5, and its way of reading past the password.
SUDO_RS = """#!/bin/sh
case " $* " in
*" -n "*) echo "sudo-rs: interactive authentication is required" >&2; exit 1 ;;
*" -S "*) sleep 0.2; password=$(dd bs=8192 count=1 2>/dev/null | head -n 1) ;;
*) exec /usr/bin/sudo "$@" ;;
esac
printf '%s\\n' "$password" | /usr/bin/sudo -S -v 2>/dev/null ||
    { echo "sudo-rs: Maximum 3 incorrect authentication attempts" >&2; exit 1; }
while [ "$1" != -- ]; do shift; done
/usr/bin/sudo -n "$@"
"""


def hosts_of(done):
    """The machine that ran each rank."""
    return [line.split()[1] for line in sorted(done.stdout.splitlines())]


def watched(seat):
    text = seat.run("curl -s 127.0.0.1:9400/metrics", status=None).stdout
    return "".join(re.findall(r'braid_node_up{Hostname="spark2"} (\d)', text))


def drawn(seat, flags=""):
    return [node["hostname"] for node in seat.run(f"braid map --json {flags}").json()["nodes"]]


class Addresses(Case):
    def test_a_node_is_found_when_its_lease_changes_or_is_anothers(self):
        cluster = self.boot("pair")
        spark1, spark2 = cluster.nodes
        laptop = cluster.laptop()
        first, second = spark1.address, spark2.address
        spark1.talk(f"braid up --hosts localhost,{second}")
        remembered = json.loads(spark2.read(FILE))["nodes"]
        self.assertEqual([node["host"] for node in remembered], [first, second])
        spark2.install_braid()
        laptop.write(FILE, spark1.read(FILE))

        top = spark1.start("braid top --listen 127.0.0.1:9400")
        wait_until(lambda: watched(spark1) == "1", "top to hear spark2")
        spark2.change_lease(f"{LAN}.77")
        wait_until(lambda: watched(spark1) == "0", "top to lose spark2")
        self.assertEqual(hosts_of(spark1.run(NAMES)), ["spark1", "spark2"])
        self.assertEqual(hosts_of(laptop.run(NAMES, says="through spark1")), ["spark1", "spark2"])

        wait_until(lambda: watched(spark1) == "1", "top to find spark2 again")
        top.signal(signal.SIGTERM)

        # Now spark2's address is spark1's, and ssh is set to trust whatever answers.
        spark1.change_lease(second)
        for seat in spark1, spark2, laptop:
            config = seat.read(".ssh/config") if seat.exists(".ssh/config") else ""
            seat.write(".ssh/config", LAX + config, 0o600)
        for seat in spark1, spark2:
            self.assertEqual(hosts_of(seat.run(NAMES)), ["spark1", "spark2"])

        spark1.talk("braid up", says=f"spark2 has moved to {LAN}.77")
        remembered = json.loads(spark2.read(FILE))["nodes"]
        self.assertEqual([node["host"] for node in remembered], [second, f"{LAN}.77"])
        self.assertNotIn("reached", spark2.run(NAMES).output)

    def test_a_ring_is_reached_with_the_lan_out(self):
        cluster = self.boot("ring", count=4)
        spark1, _, spark3, _ = cluster.nodes
        cluster.up()
        cluster.cut_lan()
        everyone = [node.name for node in cluster.nodes]
        self.assertEqual(sorted(hosts_of(spark1.run(NAMES))), everyone)
        cluster.pull((spark1, 0))
        self.assertEqual(drawn(spark1), everyone)
        self.assertEqual(drawn(spark1, "--hosts spark2"), ["spark2"])
        spark3.power_cut()
        done = spark1.run("braid map --json", status=1, says="spark3: unreachable")
        faults = [bool(node["fault"]) for node in done.json()["nodes"]]
        self.assertEqual(faults, [False, True, True, False])

    def test_a_file_of_the_first_release_and_nodes_with_one_host_key(self):
        cluster = self.boot("pair", boot=False)
        spark1, spark2 = cluster.nodes
        for path in KEY, f"{KEY}.pub":
            spark2.write(path, spark1.read(path))
        spark2.root(f"chmod 600 {KEY}")
        spark1.write(".ssh/known_hosts", "")
        cluster.boot()
        cluster.up()
        nodes = [{"host": node.address, "port": 0} for node in cluster.nodes]
        spark1.write(FILE, json.dumps({"format": 1, "rsh": None, "nodes": nodes}))
        spark2.change_lease(f"{LAN}.77")
        self.assertEqual(hosts_of(spark1.run(NAMES)), ["spark1", "spark2"])
        spark1.talk("braid up")
        self.assertEqual(json.loads(spark2.read(FILE))["nodes"][1]["host"], f"{LAN}.77")

        # The key alone would now take spark1 for spark2.
        spark2.change_lease(f"{LAN}.78")
        spark1.change_lease(f"{LAN}.77")
        self.assertEqual(hosts_of(spark1.run(NAMES)), ["spark1", "spark2"])

        nodes = [{"host": "localhost"}, {"host": "spark2"}]
        spark2.write(FILE, json.dumps({"format": 1, "nodes": nodes}))
        spark2.install_braid()
        spark2.write(".ssh/config", f"{LAX}    IdentityFile ~/.ssh/braid_ed25519\n", 0o600)
        spark2.run(NAMES, status=1, says="here localhost means spark2")


class Owners(Case):
    def test_sudo_before_up_a_reinstalled_node_and_sudo_rs(self):
        cluster = self.boot("pair", ssh_keys=False)
        spark1, spark2 = cluster.nodes
        done = spark1.talk(f"sudo braid up --hosts {cluster.hosts}", says="going on as me")
        self.assertNotIn("root@", done.output)
        self.assertEqual(spark1.run("find ~ ! -user me").stdout, "")
        self.assertEqual(hosts_of(spark1.run(NAMES)), ["spark1", "spark2"])

        spark2.reinstall()
        spark1.write("/usr/local/bin/sudo", SUDO_RS, 0o755)
        findings = spark1.run("braid doctor --json", status=1).json()["findings"]
        [finding] = [one for one in findings if one["code"] == "unreachable"]
        self.assertIn("lacks the host key that spark2 had", finding["seen"])
        self.assertIn("if it was reinstalled, run `braid up`", finding["mend"])
        spark1.run("braid up --yes", status=1, says="at a terminal")
        spark1.talk("braid up", {r"\(yes/no[^\n]*\?": "no"}, status=1)
        self.assertFalse(spark2.exists(".ssh"))
        spark1.talk("braid up", says="Answer yes only if spark2 was reinstalled")
        self.assertEqual(hosts_of(spark1.run(NAMES)), ["spark1", "spark2"])
        self.assertEqual(spark1.run("ssh spark2 hostname").stdout, "spark2\n")

    def test_more_nodes_are_cabled(self):
        cluster = self.boot("loose", count=3)
        spark1, spark2, spark3 = cluster.nodes
        cluster.cable((spark1, 0), (spark2, 1))
        cluster.cable((spark2, 0), (spark3, 1))
        done = spark1.talk("braid map", says="`braid up --hosts spark1,OTHER`")
        self.assertIn("The cluster is one node.", done.output)
        spark1.talk("braid up --hosts spark1,spark2")
        spark1.talk("braid up", says="`braid up --hosts spark1,spark2,NEW`")

        spark3.root("ip link set enp1s0f1np1 up; ip link set enP2p1s0f1np1 up")
        spark2.root("ip link set enp1s0f0np0 up; ip link set enP2p1s0f0np0 up")
        spark1.talk("braid up", says="other machines answer on spark2 port 0")
        spark1.talk("braid up --discover", says="a chain of 3")
        self.assertEqual(hosts_of(spark1.run(NAMES)), ["spark1", "spark2", "spark3"])
        self.assertEqual(drawn(spark1, f"--hosts spark2,{spark2.address}"), ["spark2"])


if __name__ == "__main__":
    main()
