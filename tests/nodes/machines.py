"""The rig itself: that its nodes are what the other tests take them for."""

from rig import HALVES, IMAGE, LAN, MANAGEMENT, NETWORK_MANAGER, NETWORKD, Case, main, wait_until


class Machines(Case):
    @classmethod
    def setUpClass(cls):
        cls.cluster = cls.boot_for_class("nvidia-pair", managers=[NETWORKD, NETWORK_MANAGER])
        cls.spark1, cls.spark2 = cls.cluster.nodes

    def pings(self, address):
        return self.spark1.root(f"ping -c1 -W1 {address}", status=None).status == 0

    def test_the_user_has_a_session_and_needs_a_password_for_sudo(self):
        self.spark1.run("sudo -n true", status=1, says="password is required")
        self.spark1.talk("sudo id -un", says="root")
        self.spark1.run("systemctl --user is-active default.target")
        self.spark1.run("braid --version && ssh spark2 '! command -v braid'")

    def test_a_node_cannot_set_the_hosts_kernel(self):
        for path in ("/proc/sys/vm/swappiness", "/sys/kernel/mm/transparent_hugepage/enabled"):
            self.spark1.root(["test", "-w", path], status=1)

    def test_a_pulled_cable_takes_the_carrier(self):
        far = self.cluster.pull((self.spark1, 1))
        self.assertEqual(self.spark2.read(f"/sys/class/net/{HALVES[1][1]}/carrier"), "0\n")
        self.cluster.cable((self.spark1, 1), far)
        wait_until(lambda: self.pings("192.168.101.11"))

    def test_the_fabric_outlives_the_lan(self):
        self.cluster.cut_lan()
        self.addCleanup(self.cluster.mend_lan)
        self.assertFalse(self.pings(self.spark2.address))
        wait_until(lambda: self.pings("192.168.100.11"))

    def test_a_name_follows_a_new_lease(self):
        for node in self.cluster.nodes:
            node.change_lease(f"{LAN}.{70 + node.number}")
            self.assertEqual(node.addresses()[MANAGEMENT], [f"{node.address}/24"])
        self.spark1.run("getent hosts spark2", says=f"{LAN}.72")

    def test_files_outlive_a_reboot_and_a_power_cut(self):
        self.spark2.write("kept", "this")
        self.spark2.root("touch /run/lost")
        self.spark2.reboot()
        self.assertFalse(self.spark2.exists("/run/lost"))
        self.spark2.start("echo ready; kill -STOP $$", "root").expect("ready")
        self.spark2.power_cut()
        self.cluster.boot()
        self.spark1.run("ssh spark2 cat kept", says="this")

    def test_an_image_goes_through_the_registry(self):
        self.spark1.load_image()
        pinned = self.spark1.push_image(IMAGE)
        self.spark2.run(
            ["docker", "run", "--rm", pinned, "python3", "-c", "print(6 * 7)"], says="42"
        )


if __name__ == "__main__":
    main()
