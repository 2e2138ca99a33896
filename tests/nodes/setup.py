"""What `braid up` and `braid down` do to an owner's keys, files and account."""

import json
import re

from rig import HALVES, NETWORK_MANAGER, NETWORKD, Case, each, main, netplan, wait_until

PROFILES = "/etc/NetworkManager/system-connections"
PASTED = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIFriend friend@laptop\n"
BY_KEY = "ssh -F none -oBatchMode=yes -oStrictHostKeyChecking=no -oIdentitiesOnly=yes -i"


def plan_of(node, said):
    return re.search(rf"^{node.name}:\r?\n((  .*\n)+)", said, re.M)[1]


def remembered(node):
    return [one["host"] for one in json.loads(node.read(".config/braid/cluster.json"))["nodes"]]


def account(node):
    return node.root("id me; ls /var/lib/systemd/linger /usr/local/bin /usr/local/lib; true").stdout


def move_as_ubuntu_does(node, half):
    """Debian's NetworkManager lacks Ubuntu's patch, which saves a profile as this."""
    keyfile = f"{PROFILES}/braid-{half}.nmconnection"
    keys = dict(re.findall(r"^(\w+)=(.*)$", node.read(keyfile), re.M))
    profile = {
        "renderer": "NetworkManager",
        "match": {"name": half},
        "addresses": [keys["address1"]],
        "mtu": int(keys["mtu"]),
        "networkmanager": {"uuid": keys["uuid"], "name": keys["id"]},
    }
    text = netplan({f"NM-{keys['uuid']}": profile})
    node.write(f"/etc/netplan/90-NM-{keys['uuid']}.yaml", text, 0o600)
    node.root(f"rm {keyfile} && netplan generate && nmcli connection reload")


class Setup(Case):
    def test_nodes_are_added_and_retired(self):
        cluster = self.boot("switch", count=3, docker_group=False)
        spark1, spark2, spark3 = cluster.nodes
        accounts = each(cluster.nodes, account)
        own_keys = spark2.read(".ssh/authorized_keys")
        spark1.talk("braid up --hosts spark1,spark2", says="Log in again")
        spark2.run("braid --version && id -nG | grep -w docker")
        spark2.run("loginctl show-user me -p Linger", says="Linger=yes")
        text = spark2.read(".ssh/authorized_keys").replace("# to here", PASTED + "# to here")
        spark2.write(".ssh/authorized_keys", text, 0o600)

        said = cluster.up().output
        self.assertIn("edit    /home/me/.ssh/authorized_keys", plan_of(spark2, said))
        self.assertNotIn("cluster.key", plan_of(spark2, said))
        spark3.run("cp .ssh/braid_ed25519 copy")
        spark3.run(f"{BY_KEY} copy spark2 true")
        old = spark3.read(".config/braid/cluster.key")
        addresses = [node.addresses() for node in (spark1, spark2)]

        said = spark1.talk(f"braid down --hosts {spark3.address}").output
        self.assertIn("The cluster is now spark1, spark2", said)
        self.assertEqual(said.count("[sudo]"), 1, said)
        self.assertEqual(account(spark3), accounts[2])
        self.assertEqual([node.addresses() for node in (spark1, spark2)], addresses)
        for node in spark1, spark2:
            spark3.run(f"{BY_KEY} copy {node.name} true", status=255, says="Permission denied")
            self.assertEqual(remembered(node), ["spark1", "spark2"])
            self.assertNotEqual(node.read(".config/braid/cluster.key"), old)
            self.assertEqual(node.read("/etc/braid/control").count("\nfabric "), 1)
        self.assertEqual(spark2.run("braid run -- hostname").stdout.count("spark"), 2)

        # A node that `up` is no longer given is retired too, though it is not restored.
        cluster.up()
        old = spark3.read(".config/braid/cluster.key")
        spark1.talk("braid up --hosts spark1,spark2 --without docker,linger")
        self.assertNotEqual(spark2.read(".config/braid/cluster.key"), old)
        spark2.run("id -nG | grep -w docker", status=1)
        spark1.talk("braid up", says="Nothing was changed")

        # One that the owner has installed since is not Braid's to remove.
        spark1.root("ln -s /usr/bin/braid /usr/local/bin/braid")
        spark1.talk("braid down")
        self.assertEqual(spark2.read(".ssh/authorized_keys"), own_keys + PASTED)
        self.assertEqual(account(spark2), accounts[1])
        self.assertTrue(spark1.exists("/usr/local/bin/braid"))

    def test_rights_are_given_only_when_asked_for_and_the_owners_own_are_kept(self):
        cluster = self.boot("pair", docker_group=False)
        spark1, spark2 = cluster.nodes
        spark2.root("echo 'Defaults umask=0000, umask_override' >/etc/sudoers.d/lax")

        def is_member():
            return "docker" in spark2.root("id -nG me").stdout.split()

        self.assertIn("`braid up --docker-group` adds you", cluster.up("--yes").output)
        spark1.talk("yes | braid up")
        self.assertFalse(is_member())
        lax = "find /usr/local /etc/braid /etc/systemd ! -type l '(' -perm /022 -o -user me ')'"
        self.assertEqual(spark2.root(lax).stdout, "")
        cluster.up("--yes", "--docker-group")
        spark1.talk("braid up --yes", says="Nothing was changed")
        self.assertTrue(is_member())

        # What an administrator does afterwards stands, either way.
        spark2.root("gpasswd --delete me docker")
        cluster.up("--yes", "--without", "linger")
        self.assertFalse(is_member())
        spark2.root("gpasswd --add me docker && loginctl enable-linger me")
        spark1.talk("braid up --yes", says="Nothing was changed")
        spark2.root("install /bin/true /usr/local/bin/braid")
        spark1.talk("braid down")
        self.assertTrue(is_member())
        spark2.root("cmp /bin/true /usr/local/bin/braid && test -e /var/lib/systemd/linger/me")
        self.assertFalse(spark2.exists("/usr/local/lib/braid-builds"))

    def test_another_users_file_at_the_commands_path_is_not_run(self):
        spark1, spark2 = self.boot("pair").nodes
        spark1.run("mkdir /tmp/build && cp /usr/bin/braid /usr/lib/braid/libnccl.so.2 /tmp/build")
        spark2.write("/tmp/build/braid", "#!/bin/sh\ntouch ~/ran\n", 0o755)
        spark2.root("chown -R nobody /tmp/build")
        spark1.run("/tmp/build/braid top --once --hosts spark2")
        self.assertFalse(spark2.exists("ran"))

    def test_the_plan_is_whole_and_a_moved_profile_is_undone(self):
        cluster = self.boot("pair", managers=[NETWORKD, NETWORK_MANAGER], boot=False)
        spark1, spark2 = cluster.nodes
        first, second = HALVES[0]
        text = netplan({first: {"addresses": ["'fd00:7::1/64'"]}})
        spark1.write("/etc/netplan/40-cx7.yaml", text, 0o600)
        cluster.boot()
        wait_until(lambda: "fd00:7::1" in spark1.root("ip -6 address").stdout)
        files = "ls /etc/netplan " + PROFILES
        before = spark2.root(files).stdout
        said = cluster.up().output
        self.assertIn(f"from {first} the address fd00:7::1/64", plan_of(spark1, said))
        self.assertNotIn("fd00:7::1", spark1.root("ip -6 address").stdout)

        # A later `up` retires the first of these, and must not take it for the owner's.
        move_as_ubuntu_does(spark2, first)
        cluster.up("--mtu", "4000")
        move_as_ubuntu_does(spark2, second)
        spark1.talk("braid down", says=f"fd00:7::1/64 back to {first}")
        self.assertEqual(spark2.root(files).stdout, before)
        spark2.reboot()
        self.assertNotIn("10.207.", spark2.root("ip address; nmcli connection").stdout)
        spark2.root("nmcli connection | grep braid-", status=1)


if __name__ == "__main__":
    main()
