"""Whole nodes for tests. docs/development.md describes them; start at cluster.py."""

import contextlib
import unittest

from .checks import RANK, state_of, sums_of
from .cluster import Cluster, each
from .layouts import LAYOUTS
from .machine import HOME, PASSWORD, USER
from .network import HALVES, MANAGEMENT, SWITCH
from .node import BUILD, IMAGE, NETWORK_MANAGER, NETWORKD, netplan
from .process import wait_until
from .router import LAN, REGISTRY
from .sandbox import enter

__all__ = [
    "BUILD",
    "HALVES",
    "HOME",
    "IMAGE",
    "LAN",
    "LAYOUTS",
    "MANAGEMENT",
    "NETWORKD",
    "NETWORK_MANAGER",
    "PASSWORD",
    "RANK",
    "REGISTRY",
    "SWITCH",
    "USER",
    "Case",
    "Cluster",
    "each",
    "enter",
    "main",
    "netplan",
    "state_of",
    "sums_of",
    "wait_until",
]


class Case(unittest.TestCase):
    maxDiff = None

    def boot(self, *layout, **options):
        """A Cluster for this test alone."""
        cluster = Cluster(*layout, **options)
        self.addCleanup(cluster.close)
        return cluster

    @classmethod
    def boot_for_class(cls, *layout, **options):
        """A Cluster that the tests of the class share. Call it from setUpClass."""
        cluster = Cluster(*layout, **options)
        cls.addClassCleanup(cluster.close)
        return cluster

    def assert_restored(self, nodes, before):
        """That the nodes come back to `before`, which has the state_of each."""
        # A manager takes a moment to get a lease, or a link-local address, again.
        with contextlib.suppress(AssertionError):
            wait_until(lambda: each(nodes, state_of) == before, timeout=30, pause=1)
        self.assertEqual(each(nodes, state_of), before)


def main():
    enter()
    unittest.main(verbosity=2, warnings="ignore")
