"""Whole nodes for tests. docs/development.md describes them; start at cluster.py."""

import unittest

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
    "REGISTRY",
    "SWITCH",
    "USER",
    "Case",
    "Cluster",
    "each",
    "enter",
    "main",
    "netplan",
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


def main():
    enter()
    unittest.main(verbosity=2, warnings="ignore")
