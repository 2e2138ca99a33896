"""A new user's first hour, on a ring of four whose cables have no addresses."""

from user import NODES, RANK, Case, main_in_lab, on, wait_until


class Journey(Case):
    def test_up_cp_run_top_and_bench(self):
        self.braid("up", *on(), "--yes", "--routes")
        (self.folder / "model").mkdir()
        (self.folder / "model/weights").write_text("0.5")
        self.braid("cp", "model", "copy")
        self.assertEqual((self.folder / "copy/weights").read_text(), "0.5")

        self.braid("run", "--detach", "--", *RANK, "0")
        wait_until(lambda: self.braid("logs").stdout.count("sum 10") == 4)
        (comm,) = wait_until(lambda: self.report("top", "--json")["communicators"])
        self.assertEqual(comm["size"], 4)
        self.braid("stop")

        report = self.report("run", "--no-labels", "braid", "bench", "all_reduce", "-e1K", "--json")
        hosts = [rank["host"] for rank in report["members"]]
        self.assertEqual(hosts, ["node0", "node1", "node3", "node2"])

        bench = ["bench", "all_reduce", "--sizes=1K", "--iters=2", "-w0"]
        report = self.report(*bench, "--json")
        self.assertEqual([rank["host"] for rank in report["members"]], list(NODES))
        paths = {(path["from"], path["to"]): path["over"] for path in report["paths"]}
        self.assertEqual(len(paths), 6)
        self.assertRegex(paths[0, 1], "enp1s0f0np0.* and .*enP2p1s0f0np0|enP2p1s0f0np0.* and .*enp")
        self.assertRegex(paths[0, 2], "node[13]")
        local = self.braid(*bench, "-n2").stdout
        self.assertEqual(local.count(" on node0, "), 2)
        self.assertIn("# Paths 0-1: SHM\n", local)

        # With no management network, plain TCP takes the routes that `up` made.
        self.cut("2.management")
        first = "ip -4 -brief address show $GLOO_SOCKET_IFNAME | grep -o '10[.0-9]*/' | head -n 1"
        done = self.braid("run", "sh", "-c", f"echo $MASTER_ADDR $BRAID_NODE_ADDR/ $({first})")
        lines = [line.split()[1:] for line in done.stdout.splitlines()]
        self.assertEqual(len({master for master, _, _ in lines}), 1)
        self.assertEqual([proven for _, proven, _ in lines], [gloos for _, _, gloos in lines])
        self.assertNotIn("warning", done.stderr)

        # Without the routes to the halves, only the devices' second addresses are left.
        for node in NODES:
            self.braid("lab", "exec", node, "ip route flush root 10.207.0.0/21 proto static")
        self.braid("run", "--network", "enp1s0f0np0", "true", says="is not the first address")


if __name__ == "__main__":
    main_in_lab("ring:4", "--addresses", "none")
