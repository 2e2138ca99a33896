"""This build, on clusters that release 0.1.0's own `braid up` has set up."""

import subprocess
import unittest

from rig import NETWORK_MANAGER, NETWORKD, RANK, Case, each, main, state_of, sums_of
from rig.sandbox import HERE, host

RELEASE = "99ce71e3e52a8f0ab505cf9dd3142caa06d5be85"


def history_has(commit):
    return (
        subprocess.run(["git", "-C", HERE, "cat-file", "-e", commit], check=False).returncode == 0
    )


@unittest.skipUnless(history_has(RELEASE), "this checkout lacks the history of release 0.1.0")
class Upgrade(Case):
    def set_up_by_the_release(self, layout, *flags):
        self.release = release = host(HERE / "build-release", RELEASE).strip()
        self.cluster = self.boot(layout, managers=[NETWORKD, NETWORK_MANAGER], build=release)
        self.nodes, self.head = self.cluster.nodes, self.cluster.nodes[0]
        for node in self.nodes:
            node.write("rank.py", RANK)
        self.before = each(self.nodes, state_of)
        self.head.run("braid --version", says="0.1.0")
        self.cluster.up(*flags)
        self.head.install_braid()

    def assert_a_job_runs(self):
        job = self.head.run("braid run -- python3 ~/rank.py")
        self.assertEqual(sorted(job.stdout.splitlines()), sums_of(len(self.nodes)))

    def assert_down_restores(self):
        self.head.talk("braid down")
        self.assert_restored(self.nodes, self.before)

    def test_run_and_down_need_no_new_up(self):
        self.set_up_by_the_release("ring", "--routes")
        self.cluster.reboot()
        self.assert_a_job_runs()
        self.head.talk("braid doctor", says="No fault was found")
        self.assert_down_restores()

    def test_down_after_a_new_up_restores_what_the_release_found(self):
        self.set_up_by_the_release("nvidia-pair-link-local")
        self.head.talk("braid up")
        # The release still runs jobs, but would leave behind what it does not know how to undo.
        self.head.install_braid(self.release)
        self.head.run("braid run -- hostname", says="spark2")
        self.head.talk("braid down", status=1, says="use the braid that wrote it")
        self.head.install_braid()
        self.assert_a_job_runs()
        self.assert_down_restores()


if __name__ == "__main__":
    main()
