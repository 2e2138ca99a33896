"""An owner's first hour, from each network that the public guides leave."""

import random

from rig import IMAGE, NETWORK_MANAGER, NETWORKD, RANK, Case, each, main, state_of, sums_of

BOTH = (NETWORKD, NETWORK_MANAGER)


class Journey(Case):
    def travel(self, layout, managers=BOTH, adopted=False, count=None):
        """With `adopted`, the owner's addresses fit the cables, and must stay."""
        cluster = self.boot(layout, count, managers=managers)
        nodes, head = cluster.nodes, cluster.nodes[0]
        head.load_image()
        head.write("model/rank.py", RANK)
        head.write("model/weights", random.randbytes(5_000_000))
        before, addresses = each(nodes, state_of), [node.addresses() for node in nodes]

        cluster.up()
        for node, old in zip(nodes, addresses, strict=True):
            if adopted:
                self.assertEqual({name: node.addresses()[name] for name in old}, old)
        head.talk("braid doctor", says="No fault was found")

        head.run("braid cp model '~/model'")
        self.assertEqual(len({node.run("sha256sum model/*").stdout for node in nodes}), 1)
        head.run(f"braid cp --image {IMAGE}")
        job = head.run(f"braid run --docker {IMAGE} -v ~/model:/model -- python3 /model/rank.py")
        self.assertEqual(sorted(job.stdout.splitlines()), sums_of(len(nodes)))

        head.talk("braid down")
        self.assert_restored(nodes, before)

    def test_fresh_pair(self):
        self.travel("pair")

    def test_fresh_ring_of_four(self):
        self.travel("ring", count=4)

    def test_nvidia_pair_with_static_addresses(self):
        self.travel("nvidia-pair", adopted=True)

    def test_nvidia_pair_with_link_local_addresses(self):
        self.travel("nvidia-pair-link-local", [NETWORKD])

    def test_nvidia_ring(self):
        self.travel("nvidia-ring", adopted=True)

    def test_nvidia_switch_with_static_addresses(self):
        self.travel("nvidia-switch", adopted=True, count=3)

    def test_nvidia_switch_with_dhcp(self):
        self.travel("nvidia-switch-dhcp", count=3)

    def test_nvidia_switch_with_link_local_addresses(self):
        self.travel("nvidia-switch-link-local", [NETWORKD], count=3)

    def test_eugr_ring(self):
        self.travel("eugr-ring", adopted=True)


if __name__ == "__main__":
    main()
