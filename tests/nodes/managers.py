"""`braid up` and `down` under real netplan with networkd, and real NetworkManager."""

from rig import (
    HALVES,
    MANAGEMENT,
    NETWORK_MANAGER,
    NETWORKD,
    Case,
    each,
    main,
    state_of,
    wait_until,
)

FIRST, SECOND = HALVES[0]
# One file holds the management network too, and the other node has a profile of its own making.
# `critical` keeps the lease while networkd is stopped.
SHARED_FILE = f"""# The owner's own comment
network:
  version: 2
  ethernets:
    {MANAGEMENT}: {{dhcp4: true, critical: true}}
    {FIRST}: {{addresses: [192.168.100.10/24]}}
"""
PROFILE = f"""[connection]
id=old
type=ethernet
interface-name={FIRST}
[ipv4]
method=manual
address1=192.168.200.11/24
"""


class Managers(Case):
    def setUp(self):
        self.cluster = self.boot("pair", managers=[NETWORKD, NETWORK_MANAGER], boot=False)
        self.nodes = spark1, spark2 = self.cluster.nodes
        spark1.write("/etc/netplan/00-installer-config.yaml", SHARED_FILE, 0o600)
        spark2.write("/etc/NetworkManager/system-connections/old.nmconnection", PROFILE, 0o600)
        self.cluster.boot()
        wait_until(lambda: all(node.addresses()[FIRST] for node in self.nodes))

    def watch_management(self):
        return [
            node.start(f"ip -4 monitor address dev {MANAGEMENT}", "root") for node in self.nodes
        ]

    def assert_planned(self, node):
        def planned():
            addresses = node.addresses()
            return all(
                f"10.207.{half}.{node.number}/24" in addresses[HALVES[0][half]] for half in (0, 1)
            )

        wait_until(planned, f"the addresses of {node}")
        self.assertNotIn("192.168.", str(node.addresses()[FIRST]))
        self.assertEqual(node.read(f"/sys/class/net/{SECOND}/mtu"), "9000\n")
        self.assertEqual(node.read(f"/proc/sys/net/ipv4/conf/{SECOND}/arp_ignore"), "1\n")
        own, far = node.number, 3 - node.number
        route = rf"via 10\.207\.\d\.{far} .*src 10\.207\.2\.{own} "
        self.assertRegex(node.root(f"ip route get 10.207.2.{far}").stdout, route)

    def test_the_plan_returns_at_boot_and_management_is_never_dropped(self):
        before = each(self.nodes, state_of)
        watchers = self.watch_management()
        self.cluster.up("--routes")
        each(self.nodes, self.assert_planned)
        self.assertEqual(
            [watcher.stdout for watcher in watchers if "Deleted" in watcher.stdout], []
        )

        self.cluster.reboot()
        watchers = self.watch_management()
        each(self.nodes, self.assert_planned)
        doctor = self.nodes[0].talk("braid doctor", says="No fault was found")
        self.assertRegex(doctor.stdout, "ok +reboot")
        self.assertRegex(doctor.stdout, "ok +collective")
        self.nodes[0].talk("braid down")
        self.assert_restored(self.nodes, before)
        self.assertEqual(
            [watcher.stdout for watcher in watchers if "Deleted" in watcher.stdout], []
        )

    def test_a_stopped_networkd_is_not_started(self):
        spark1 = self.nodes[0]
        self.cluster.up("--routes")
        spark1.root("systemctl stop systemd-networkd.socket systemd-networkd.service")
        spark1.talk("braid up --no-routes", says="systemd-networkd is not running")
        spark1.root("systemctl is-active systemd-networkd", status=3)
        self.assertNotIn("10.207.2.", str(spark1.addresses()))


if __name__ == "__main__":
    main()
