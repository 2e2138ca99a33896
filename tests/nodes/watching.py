"""`braid doctor` and `braid top` on NVIDIA's guide's network, with real firewalls and cables."""

import re

from rig import HALVES, NETWORK_MANAGER, NETWORKD, PASSWORD, SWITCH, Case, main, wait_until

CLOSED = {
    "ufw": "ufw allow ssh && ufw --force enable",
    "iptables": """for tool in iptables ip6tables; do
        $tool -N mine && $tool -A INPUT -j mine && $tool -A mine -i lo -j ACCEPT &&
        $tool -A mine -p tcp --syn ! --dport 22 -j DROP; done""",
}
OPEN = {"ufw": "ufw disable", "iptables": "iptables -F INPUT && ip6tables -F INPUT"}


class Firewalls(Case):
    def faults(self, cluster, settings=""):
        doctor = f"{settings} braid doctor --hosts {cluster.hosts} --report report.json"
        cluster.nodes[0].talk(doctor, status=None)
        report = cluster.nodes[0].run("cat report.json").json()
        return [one for one in report["findings"] if one["level"] == "fault"]

    def test_each_firewall_is_named_and_the_doctors_rules_open_it(self):
        cluster = self.boot("nvidia-pair")
        spark2 = cluster.nodes[1]
        # Docker's rules drop only what is forwarded, and are no firewall for this.
        spark2.root("docker info")
        self.assertEqual(self.faults(cluster), [])
        for node in cluster.nodes:
            node.root("echo BRAID_PORTS=29600-29699 >>/etc/environment")
        for kind, closing in CLOSED.items():
            with self.subTest(kind):
                spark2.root(closing)
                (fault,) = self.faults(cluster)
                self.assertEqual((fault["code"], fault["node"]), ("firewall", "spark2"))
                self.assertIn(f"spark2 has a firewall ({kind})", fault["seen"])
                rules, ports = re.fullmatch(
                    "on spark2: (.*); and on every node set (.*)", fault["mend"]
                ).groups()
                for rule in rules.split(" && "):
                    self.assertRegex(rule, r"(in on|-i) en\w+ .*29600:29699")
                spark2.root(rules)
                self.assertEqual(self.faults(cluster, ports), [])
                spark2.root(OPEN[kind])


class Cables(Case):
    def test_a_pulled_or_moved_cable_shows_with_no_job_and_no_root(self):
        cluster = self.boot("nvidia-pair", managers=[NETWORKD, NETWORK_MANAGER])
        spark1, spark2 = cluster.nodes
        spark2.root(CLOSED["ufw"])
        cluster.up()
        spark1.run("braid top --once", says="healthy")
        self.addCleanup(spark1.start("braid top --listen 9401").signal, 15)

        def halves_up():
            metrics = spark1.run("curl -s localhost:9401/metrics", status=None).stdout
            return "".join(re.findall(r"braid_half_up\{.*\} (\d)", metrics))

        wait_until(lambda: halves_up() == "1111")
        far = cluster.pull((spark1, 1))
        wait_until(lambda: halves_up() == "0000")
        spark1.run("braid top --once --local", status=1, says=f"{HALVES[1][0]} has no link")
        cluster.cable((spark1, 1), SWITCH)
        wait_until(
            lambda: "no answer from spark2" in spark1.run("braid top --once", status=1).stdout
        )
        cluster.pull((spark1, 1))
        cluster.cable((spark1, 1), far)
        wait_until(lambda: halves_up() == "1111")

    def test_a_node_that_was_off_at_the_start_is_taken_up(self):
        cluster = self.boot("pair")
        spark1, spark2 = cluster.nodes
        cluster.up()
        spark2.shut_down()
        top = spark1.start("braid top --listen 9401 --sudo", terminal=True)
        top.expect("password for me")
        top.type(f"{PASSWORD}\n")

        def nodes_up():
            metrics = spark1.run("curl -s localhost:9401/metrics", status=None).stdout
            return "".join(re.findall(r"braid_node_up\{.*\} (\d)", metrics))

        wait_until(lambda: nodes_up() == "10")
        spark2.boot()
        wait_until(lambda: nodes_up() == "11")
        spark2.root("pgrep -u root -f 'braid node$'")


if __name__ == "__main__":
    main()
