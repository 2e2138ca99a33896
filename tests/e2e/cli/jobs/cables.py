"""`braid cp` keeps to the cables, and `braid run` numbers its ranks to suit them."""

import json
import random

from user import BRAID, HERE, NODES, PYTHON, Case, main_in_lab, on

SIZE = 4 << 20
NO_PROBES = ("--network", "none")  # The launcher's own would count as traffic on management.
WHERE = ["sh", "-c", "echo $RANK $BRAID_LAB_NODE"]


class Cables(Case):
    def remember(self, *nodes, rsh="braid lab exec"):
        cluster = {"format": 1, "rsh": rsh, "nodes": [{"host": node} for node in nodes]}
        (self.folder / "cluster.json").write_text(json.dumps(cluster))
        return {"BRAID_STATE_DIR": self.folder}

    def received(self):
        """The bytes that have arrived at each (node, port). Management is port None."""
        totals = {}
        for node in self.report("lab", "report")["nodes"]:
            for device in node["devices"]:
                key = node["node"], device["port"]
                totals[key] = totals.get(key, 0) + device["rx_bytes"]
        return totals

    def loads_since(self, before):
        """The same, in whole units of SIZE, wherever there was one; on management, a tenth."""
        loads = {key: now - before[key] for key, now in self.received().items()}
        least = {0: SIZE, 1: SIZE, None: SIZE / 10}
        return {key: load // SIZE for key, load in loads.items() if load >= least[key[1]]}


class Copy(Cables):
    """Each node sees a folder of its own at `disk`, and refuses the login if that is missing."""

    def setUp(self):
        super().setUp()
        for name in ("disk", *NODES):
            (self.folder / name).mkdir()
        (self.folder / "weights").write_bytes(random.randbytes(SIZE))
        line = f"mount --bind {self.folder}/\\$(uname -n) {self.folder}/disk && $2"
        self.rsh = str(self.script("rsh", f'echo "$1" >>logins; exec braid lab exec "$1" "{line}"'))

    def copy(self, *nodes, **more):
        """Returns the relays and the loads. With no nodes, it copies to the remembered ones."""
        before = self.received()
        hosts = on(*nodes, rsh=self.rsh) if nodes else []
        report = self.report("cp", "weights", "disk/model/", "--json", *hosts, **more)
        names = [node["name"] for node in report["nodes"]]
        self.assertEqual(names, list(nodes) or names)
        for node in names:
            copy = self.folder / node / "model/weights"
            self.assertTrue(copy.read_bytes() == (self.folder / "weights").read_bytes())
        self.assertEqual({path.parent.name for path in self.folder.glob("node*/*")}, set(names))
        return report["relays"], self.loads_since(before)

    def test_the_opposite_node_is_reached_through_a_remembered_one(self):
        found = self.copy("node2", says="through node3", **self.remember(*NODES))
        self.assertEqual(found, (["node3"], {(3, 0): 1, (2, 0): 1}))

    def test_with_nothing_remembered_the_cables_are_followed(self):
        self.assertEqual(self.copy("node2"), (["node3"], {(3, 0): 1, (2, 0): 1}))

    def test_a_remembered_cluster_may_lack_the_nodes_between(self):
        relays, loads = self.copy(**self.remember("node0", "node2", rsh=self.rsh))
        self.assertEqual((relays, loads), (["node3"], {(3, 0): 1, (2, 0): 1}))

    def test_hosts_that_join_one_another_need_no_other_login(self):
        found = self.copy("node2", "node1", **self.remember(*NODES))
        self.assertEqual(found, ([], {(1, 1): 1, (2, 1): 1}))
        self.assertEqual(set((self.folder / "logins").read_text().split()), {"node1", "node2"})

    def test_a_chain_is_followed_to_its_end(self):
        self.cut("0.1")
        found = self.copy("node3", **self.remember(*NODES))
        self.assertEqual(found, (["node1", "node2"], {(1, 1): 1, (2, 1): 1, (3, 1): 1}))

    def test_a_node_that_refuses_the_login_is_gone_round(self):
        (self.folder / "node3").rmdir()
        found = self.copy("node2", **self.remember(*NODES))
        self.assertEqual(found, (["node1"], {(1, 1): 1, (2, 1): 1}))

    def test_with_no_way_left_the_management_network_serves_and_the_cause_is_said(self):
        (self.folder / "node1").rmdir()
        (self.folder / "node3").rmdir()
        found = self.copy("node2", says="node3 cannot relay: unreachable", **self.remember(*NODES))
        self.assertEqual(found, ([], {(2, None): 1}))


class Order(Cables):
    def order(self, *flags, lab=None, **more):
        """The node of each rank."""
        words = ["run", "--no-labels", *flags, "--", *WHERE]
        if lab:
            words = ["lab", lab, "--ranks", "0", "--", BRAID, *words]
        lines = sorted(self.braid(*words, **more).stdout.splitlines())
        return "".join(line.split()[1] for line in lines)

    def test_each_group_of_two_by_two_has_a_cable_of_its_own(self):
        before = self.received()
        program = [*PYTHON, HERE / "grid.py", str(SIZE)]
        says = "in the order node0, node1, node3, node2"
        self.braid("run", *NO_PROBES, "--", *program, says=says, **self.remember(*NODES))
        expected = {(node, port): 1 for node in range(4) for port in range(2)}
        self.assertEqual(self.loads_since(before), expected)

    def test_two_by_two_keeps_to_the_cables_in_the_order_that_the_hosts_are_named(self):
        before = self.received()
        self.braid("run", *on(), *NO_PROBES, "--", *PYTHON, HERE / "grid.py", str(SIZE))
        self.assertEqual({port for _, port in self.loads_since(before)}, {0, 1})

    def test_the_first_node_keeps_rank_0_however_the_rest_are_listed(self):
        self.assertEqual(self.order(**self.remember("node2", "node0", "node3", "node1")), "2310")

    def test_an_order_that_was_asked_for_is_kept(self):
        remembered = self.remember(*NODES)
        self.assertEqual(self.order(*on(), **remembered), "0123")
        self.assertEqual(self.order("--order", "hosts", **remembered), "0123")
        self.braid("run", "--order", "hosts", "--nccl", "true", status=2, says="takes no --order")

    def test_pipelines_follow_the_cables(self):
        for lab, listed, expected in (
            ("ring:4", "0:2,2:2,1:2,3:2", "00112233"),
            ("ring:6", "0,3,5,1,4,2", "054321"),
            ("chain:4", "0,3,1,2", "0123"),
            ("chain:4", "2,1,0,3", "2310"),
            ("switch:4", "0,3,1,2", "0312"),
        ):
            with self.subTest(lab=lab, listed=listed):
                hosts = on(*(f"node{host}" for host in listed.split(",")))
                self.assertEqual(self.order(*hosts, "--order", "cables", lab=lab), expected)


if __name__ == "__main__":
    main_in_lab("ring:4")
