"""What owners set for NCCL does under Braid what they meant."""

from cluster import INVALID_ARGUMENT, SYSTEM_ERROR, Cluster, inside, main, ring_halves
from rdma import PAIR, RdmaCase, on_rdma

FIRST_HALVES = {"0.0.0", "1.0.0"}
SECOND = "enP2p1s0f0np0"


def configure(cluster, net_name, traffic_class=-1, version=0):
    for puppet in cluster.puppets:
        puppet.ask(f"config {net_name} {traffic_class} {version}")


class Recipes(RdmaCase):
    def test_the_mesh_plugins_recipe_gets_rdma(self):
        def check(settings):
            with on_rdma("ring:3", NCCL_IB_DISABLE=1, **settings) as cluster:
                self.assertEqual(self.used(cluster, cluster.init(), 4 << 20), ring_halves(3))
                self.assert_quiet(cluster)

        whole = {"NCCL_NET": "Mesh", "NCCL_NET_PLUGIN": "mesh", "NCCL_SOCKET_IFNAME": "enP7s7"}
        self.each(check, [(whole,), ({"NCCL_NET_PLUGIN": "libnccl-net-mesh.so"},)])

    def test_the_plugin_of_an_image_does_not_bring_rdma_back(self):
        with on_rdma("pair", NCCL_IB_DISABLE=1, NCCL_NET_PLUGIN="spcx") as cluster:
            self.assertEqual(set(cluster.traffic(cluster.init(), "all_reduce")), PAIR)
            self.assert_warned(cluster, range(2), "over TCP", "NCCL_IB_DISABLE=1 is set")

    def test_a_job_that_began_on_rdma_as_asked_goes_on_by_the_last_resort(self):
        with on_rdma("pair", NCCL_NET="IB") as cluster:
            group = cluster.init()
            self.assertEqual(self.used(cluster, group, 4 << 20), PAIR)
            cluster.cut("0.0")
            cluster.settled = False
            management = {"0.management", "1.management"}
            self.assertEqual(set(cluster.traffic(group, "all_reduce")), management)
            cluster.init(slot=1).call("all_reduce", 4096)

    def test_insisting_on_rdma_is_met_by_relays(self):
        with on_rdma("chain:3", NCCL_NET="IB") as cluster:
            cluster.init().call("alltoall", 4096)
            self.assert_quiet(cluster)


class Configs(RdmaCase):
    def assert_marked(self, cluster, group, traffic_class, service_level):
        self.await_use(cluster, group, PAIR)
        for name, value in ("traffic_class", traffic_class), ("service_level", service_level):
            self.assertEqual({cluster.rdma_counts(name)[half] for half in PAIR}, {value})

    def test_a_config_chooses_the_transport_unless_the_environment_does(self):
        def check(settings, by_rdma, warners):
            with on_rdma("pair", **settings) as cluster:
                configure(cluster, "Socket")
                self.assertEqual(self.used(cluster, cluster.init(), 4 << 20), by_rdma)
                self.assert_warned(cluster, warners, "config->netName=Socket is set")

        self.each(check, [({}, None, [0, 1]), ({"NCCL_NET": "IB"}, PAIR, [])])

    def test_a_later_config_can_insist_on_rdma_and_a_retry_need_not(self):
        def check(first):
            with Cluster("pair") as cluster:
                configure(cluster, first)
                cluster.init()
                configure(cluster, "IB")
                for puppet in cluster.start_init(slot=1).puppets:
                    answer = puppet.answer()
                    self.assertEqual(answer.code, SYSTEM_ERROR)
                    self.assertIn(
                        "config->netName=IB is set, and no RDMA port reaches", answer.text
                    )
                configure(cluster, "Socket")
                cluster.init(slot=1).call("all_reduce", 4096)

        self.each(check, [("-",), ("Mesh",)])

    def test_each_communicator_in_turn_gets_the_transport_that_it_names(self):
        with on_rdma("pair") as cluster:
            for name, by_rdma in [("Socket", False), ("IB", True), ("Socket", False), ("-", True)]:
                configure(cluster, name)
                group = cluster.init()
                self.assertEqual(bool(self.used(cluster, group, 4 << 20)), by_rdma, name)
                group.ask("destroy")
            self.assert_warned(cluster, range(2), "config->netName=Socket is set")

    def test_sockets_do_not_take_rdma_from_a_living_communicator(self):
        with on_rdma("pair") as cluster:
            world = cluster.init()
            configure(cluster, "Socket")
            cluster.init(slot=1)
            self.assertTrue(self.used(cluster, world, 4 << 20))
            self.assertEqual(len(cluster.warnings("only some have config->netName=Socket")), 1)

    def test_a_later_traffic_class_reaches_the_queue_pairs(self):
        with on_rdma("pair") as cluster:
            world = cluster.init()
            self.assert_marked(cluster, world, 0, 0)
            configure(cluster, "-", 106)
            self.assert_marked(cluster, cluster.init(slot=1), 106, 0)
            self.assert_quiet(cluster)
            configure(cluster, "-", 5)
            cluster.init(slot=2)
            self.assert_marked(cluster, world, 5, 5)
            self.assertEqual(len(cluster.warnings("differ in config->trafficClass")), 1)

    def test_the_environment_overrides_it_and_an_older_configs_padding_is_none(self):
        def check(settings, version, marks):
            with on_rdma("pair", **settings) as cluster:
                configure(cluster, "-", 5, version)
                self.assert_marked(cluster, cluster.init(), *marks)

        self.each(check, [({"NCCL_IB_TC": 96}, 0, (96, 5)), ({}, 22501, (0, 0))])

    def test_a_class_that_does_not_fit_is_refused(self):
        with Cluster("pair", [0]) as cluster:
            configure(cluster, "-", 256)
            answer = cluster.start_init().puppets[0].answer()
            self.assertEqual(answer.code, INVALID_ARGUMENT)
            self.assertIn("config->trafficClass is 256, and must be from 0 to 255", answer.text)


class IdleHalves(RdmaCase):
    def test_a_setting_that_names_one_half_is_named(self):
        with on_rdma("pair", NCCL_IB_HCA="rocep1s0f0") as cluster:
            self.assertEqual(self.used(cluster, cluster.init(), 4 << 20), FIRST_HALVES)
            cluster.init(slot=1)
            self.assert_warned(cluster, range(2), "is idle", "leaves out roceP2p1s0f0", "unset it")

    def test_so_is_a_half_with_no_address_or_a_wrong_one(self):
        def check(address, warners, cause):
            with Cluster("pair --no-ipv6", after_up=True) as cluster:
                inside(cluster.puppets[1], f"ip address flush dev {SECOND}", "")
                if address:
                    inside(cluster.puppets[1], f"ip address add {address} dev {SECOND}", "")
                self.assertEqual(set(cluster.traffic(cluster.init(), "all_reduce")), FIRST_HALVES)
                warnings = cluster.warnings("is idle", SECOND, cause, "braid up")
                self.assertEqual((len(warnings), warnings), (warners, cluster.warnings()))

        cases = [
            (None, 1, "has no address"),
            ("10.9.9.2/24", 2, "share no subnet"),
            ("10.101.0.1/30", 1, "both have the address 10.101.0.1"),
        ]
        self.each(check, cases)


if __name__ == "__main__":
    main()
