"""How commands know nodes and reach them, as leases change, the LAN fails and nodes are renewed."""

import json

from rig import LAN, Case, main

FILE = ".config/braid/cluster.json"
KEY = "/etc/ssh/ssh_host_ed25519_key"
LAX = "Host *\n    StrictHostKeyChecking no\n    UserKnownHostsFile /dev/null\n"
NAMES = "braid run --network none -- hostname"


def hosts_of(done):
    """The machine that ran each rank."""
    return [line.split()[1] for line in sorted(done.stdout.splitlines())]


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

        spark2.change_lease(f"{LAN}.77")
        done = spark1.run(NAMES, says="spark2 is reached over the fabric")
        self.assertEqual(hosts_of(done), ["spark1", "spark2"])
        self.assertEqual(hosts_of(laptop.run(NAMES, says="through spark1")), ["spark1", "spark2"])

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

    def test_nodes_with_one_host_key_are_told_apart(self):
        cluster = self.boot("pair", boot=False)
        spark1, spark2 = cluster.nodes
        for path in KEY, f"{KEY}.pub":
            spark2.write(path, spark1.read(path))
        spark2.root(f"chown root: {KEY}; chmod 600 {KEY}")
        spark1.write(".ssh/known_hosts", "")
        cluster.boot()
        second = spark2.address
        spark1.talk(f"braid up --hosts {spark1.address},{second}")
        spark2.change_lease(f"{LAN}.77")
        spark1.change_lease(second)
        self.assertEqual(hosts_of(spark1.run(NAMES)), ["spark1", "spark2"])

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

    def test_a_file_of_the_first_release_gains_the_fabric_from_known_hosts(self):
        cluster = self.boot("pair")
        spark1, spark2 = cluster.nodes
        cluster.up()
        nodes = [{"host": node.address, "port": 0} for node in cluster.nodes]
        spark1.write(FILE, json.dumps({"format": 1, "rsh": None, "nodes": nodes}))
        spark2.change_lease(f"{LAN}.77")
        self.assertEqual(hosts_of(spark1.run(NAMES)), ["spark1", "spark2"])
        spark1.talk("braid up")
        self.assertEqual(json.loads(spark2.read(FILE))["nodes"][1]["host"], f"{LAN}.77")

        nodes = [{"host": "localhost"}, {"host": "spark2"}]
        spark2.write(FILE, json.dumps({"format": 1, "nodes": nodes}))
        spark2.install_braid()
        spark2.write(".ssh/config", f"{LAX}    IdentityFile ~/.ssh/braid_ed25519\n", 0o600)
        spark2.run(NAMES, status=1, says="here localhost means spark2")


class Owners(Case):
    def test_sudo_before_up_and_a_reinstalled_node(self):
        cluster = self.boot("pair", ssh_keys=False)
        spark1, spark2 = cluster.nodes
        done = spark1.talk(f"sudo braid up --hosts {cluster.hosts}", says="going on as me")
        self.assertNotIn("root@", done.output)
        self.assertEqual(spark1.run("find ~ ! -user me").stdout, "")
        self.assertEqual(hosts_of(spark1.run(NAMES)), ["spark1", "spark2"])

        spark2.reinstall()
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
