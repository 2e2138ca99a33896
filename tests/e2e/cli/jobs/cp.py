"""`braid cp` makes each node's folder equal the source, and touches nothing else."""

import contextlib
import hashlib
import os
import shutil
import signal
import subprocess

from disks import BLOCK, OTHERS, Disks, describe
from user import main_in_lab, on, processes, wait_until


class Copy(Disks):
    def test_modes_times_links_and_odd_names_arrive(self):
        self.make_cache()
        for name, size, mode in (
            ("empty", 0, 0o600),
            ("run.sh", 1, 0o755),
            ("a b/-$'\n\udcff", 4097, 0o444),
            ("one block", BLOCK, 0o640),
        ):
            self.put(name, size, mode)
        (self.source / "hollow").mkdir(0o700)
        (self.source / "dangling").symlink_to("/nowhere")
        (self.source / "a b").chmod(0o555)
        report = self.copy(nodes=["node0", *OTHERS])
        self.assert_alike("node0", *OTHERS)
        self.assertEqual(report["sent_bytes"], 3 * BLOCK + 4103)

    def test_a_snapshot_alone_gets_its_blobs_and_a_file_alone_its_name(self):
        snapshot = self.make_cache()
        data = (self.source / "blobs/aa").read_bytes()
        self.copy(source=snapshot, nodes=["node1"])
        self.copy(source=snapshot / "model.safetensors", nodes=["node2"], to="disk/model/")
        for node in ("node1", "node2"):
            self.assertTrue((self.at(node) / "model.safetensors").read_bytes() == data)

    def test_only_what_differs_is_sent(self):
        for name in ("same", "touched", "changed", "gone", "rotten"):
            self.put(name, 100_000)
        self.copy()
        (self.at("node1") / "touched").touch()
        (self.at("node2") / "changed").write_bytes(bytes(100_000))
        (self.at("node3") / "gone").unlink()
        report = self.copy("--force")
        self.assertEqual([node["written_bytes"] for node in report["nodes"]], [0, 100_000, 100_000])
        self.assertEqual(report["sent_bytes"], 200_000)
        self.assert_alike()

        (self.at("node2") / "rotten").write_bytes(bytes(100_000))
        shutil.copystat(self.source / "rotten", self.at("node2") / "rotten")
        self.assertEqual(self.copy("--checksum")["sent_bytes"], 100_000)
        self.assert_alike()

    def interrupt(self):
        """Returns the partial file of a copy that was killed with two blocks written."""
        self.put("big", 24 * BLOCK)
        start = (self.source / "big").read_bytes()[: 2 * BLOCK]
        job = self.start(*self.words(nodes=["node1"]))

        def partial():
            for path in self.at("node1").glob(".braid-partial/" + "?" * 32):
                with open(path, "rb") as file:
                    return file.read(len(start)) == start and path
            return None

        path = wait_until(partial)
        for pid in processes("cp-rank"):
            # One may already have seen the other's end.
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.finish(job, 1)
        self.assertFalse((self.at("node1") / "big").exists())
        return path

    def test_a_copy_resumes_from_the_last_good_block(self):
        self.source.chmod(0o777)
        with open(self.interrupt(), "r+b") as partial:
            partial.seek(BLOCK + 7)
            partial.write(b"damage")
        self.assertEqual(self.copy(nodes=["node1"])["sent_bytes"], 23 * BLOCK)
        self.assert_alike("node1")

    def test_a_source_that_changes_fails_the_copy(self):
        self.put("big", 24 * BLOCK)
        job = self.start(*self.words(nodes=["node1"]))
        wait_until(lambda: list(self.at("node1").glob(".braid-partial/" + "?" * 32)))
        (self.source / "big").touch()
        self.finish(job, 1, "big has changed")
        self.assertFalse((self.at("node1") / "big").exists())

    def test_no_link_leads_a_write_outside(self):
        self.put("folder/file", 10)
        self.put("file", 4)
        (outside := self.folder / "outside").mkdir()
        (outside / "file").write_text("mine")
        before = describe(outside)
        self.at("node1").mkdir()
        (self.at("node1") / "folder").symlink_to(outside)
        (self.at("node1") / "file").symlink_to(outside / "file")
        self.braid(*self.words(nodes=["node1"]), status=1, says=f"folder is a link to {outside}")
        self.copy("--force", nodes=["node1"])
        self.assert_alike("node1")
        (self.at("node1") / ".braid-partial").symlink_to(outside)
        self.braid(*self.words(nodes=["node1"]), status=1, says=".braid-partial")
        self.assertEqual(describe(outside), before)

    def test_a_full_disk_is_named_before_and_during_a_copy(self):
        disk = self.folder / "node2"
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "small", disk], check=True)
        self.addCleanup(subprocess.run, ["umount", disk], check=True)
        # `braid lab exec` starts from the lab's first mounts, which lack this one.
        enter = f"nsenter --mount=/proc/{os.getpid()}/ns/mnt --wd={self.folder} unshare --mount"
        bind = f"mount --bind {self.folder}/$1 {self.folder}/disk"
        inner = """sh -c '"$LINE"'"""
        self.script("rsh", f'LINE="{bind}; $2" exec braid lab exec "$1" {enter} {inner}')
        big = self.put("big", 2 << 20)
        self.braid(*self.words(), status=1, says="node2: no space on the disk")
        # Room that an earlier copy reserved counts towards what is needed.
        big = self.put("big", 700 << 10)
        name = hashlib.blake2b(b"big", digest_size=16).hexdigest()
        (partial := self.at("node2") / ".braid-partial" / name).touch()
        subprocess.run(["fallocate", "--keep-size", "--length=700K", partial], check=True)
        self.copy(nodes=["node2"])
        self.assert_alike("node2")
        (self.at("node2") / "big").unlink()
        big.unlink()
        for number in range(300):  # each takes a whole page
            self.put(f"small-{number}", 1)
        self.braid(*self.words(nodes=["node2"]), status=1, says="node2: the disk is full")
        for path in self.at("node2").glob("small-*"):
            self.assertEqual(path.read_bytes(), (self.source / path.name).read_bytes())

    def test_the_source_and_a_shared_folder_are_written_by_nobody_and_by_one(self):
        self.put("file", 1000)
        before = describe(self.source)
        self.assertEqual(self.report("cp", "source", "source", "--json", *on())["sent_bytes"], 0)
        self.braid("cp", "source", "source/in", *on("node0"), status=1, says="inside the source")
        (self.folder / "shared").mkdir(0o700)
        nodes = self.report("cp", "source", "shared", "--json", *on())["nodes"]
        self.assertEqual(describe(self.folder / "shared")["."][0], "0o40700")
        self.assertEqual(sorted(node["written_bytes"] for node in nodes), [0, 0, 0, 1000])
        self.assertEqual(describe(self.folder / "shared")["file"], before["file"])

    def test_one_file_is_never_copied_onto_itself(self):
        link = self.make_cache() / "model.safetensors"
        self.assertEqual(self.report("cp", link, link, "--json", *on())["sent_bytes"], 0)
        self.braid("cp", link, link.parent, *on())
        self.assertTrue(link.is_symlink())
        self.braid("cp", link, f"{link.parent}/below/", *on())
        self.assertTrue((link.parent / "below" / link.name).read_bytes() == link.read_bytes())

    def test_the_page_cache_is_left_alone(self):
        if subprocess.getoutput(f"stat -fc %T {self.folder}") == "tmpfs" or not shutil.which(
            "fincore"
        ):
            self.skipTest("this needs fincore, and a temporary folder on a disk")
        with open(path := self.put("big", 3 * BLOCK + 1), "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.copy(nodes=["node1"])
        pages = subprocess.check_output(["fincore", "-no", "PAGES", path, self.at("node1") / "big"])
        self.assertEqual(pages.split(), [b"0", b"0"])

    def test_what_is_wrong_is_named(self):
        self.put("name", 1)
        (self.at("node1") / "name").mkdir(parents=True)
        self.braid(*self.words(nodes=["node1"]), status=1, says="name is a folder")
        self.braid(*self.words(source="absent"), status=1, says="cannot read absent")
        self.braid("cp", "source", *on(), status=2, says="give SOURCE")


if __name__ == "__main__":
    main_in_lab("ring:4", "--rate", "200M")
