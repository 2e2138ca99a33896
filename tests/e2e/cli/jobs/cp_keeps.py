"""After `braid cp`, no node has less than it had, and the user knows what was and was not done."""

import json
import os
import random
import subprocess
import time
from pathlib import Path

from disks import BLOCK, Disks, describe
from user import BUILD, main_in_lab, on, wait_until


def write(path, text, age=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (time.time() - age,) * 2)
    return path


def link(path, target, age=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    os.utime(path, (time.time() - age,) * 2, follow_symlinks=False)


def texts(root):
    """What a program reads under each name."""
    return {str(p.relative_to(root)): p.read_text() for p in root.rglob("*") if p.is_file()}


def names(paths):
    return sorted(Path(path).name for path in paths)


class Keeps(Disks):
    def setUp(self):
        super().setUp()
        self.there = self.at("node1")

    def send(self, *flags, nodes=("node1",), status=0, says="", **choices):
        """Returns the last node's report, and keeps what was said."""
        done = self.braid(*self.words(*flags, nodes=nodes, **choices), status=status, says=says)
        self.said = done.stderr
        node = json.loads(done.stdout)["nodes"][-1]
        return node | {"left": {Path(left["path"]).name: left["why"] for left in node["left"]}}

    def make_hub(self, model):
        for blob, name in (("aa", "model.safetensors"), ("bb", "model.bin"), ("cc", "original/x")):
            write(model / "blobs" / blob, blob)
            link(model / "snapshots/1" / name, "../" * name.count("/") + f"../../blobs/{blob}")
        write(model / "refs/main", "1")

    def share_blob(self, model, blob):
        """As huggingface_hub 2 does with large files, at the top of the cache."""
        (model.parent / "blobs" / blob).mkdir(parents=True)
        (model / "blobs" / blob).rename(model.parent / "blobs" / blob / "hash")
        link(model / "blobs" / blob, f"../../blobs/{blob}/hash")

    def test_links_out_of_the_source_are_followed_and_the_others_lead_where_they_did(self):
        other = self.folder / "other"
        link(self.source / "weights", write(other / "weights", "real"))
        write(self.there / "weights", "real", age=100)
        self.make_hub(other / "models--a")
        link(self.source / "models--a", "../other/models--a")
        link(other / "models--a/back", self.source)
        write(self.source / "sub/file", "inner")
        link(self.source / "sub/absolute", self.source / "sub/file")
        link(self.source / "out and in", "../source/sub/file")
        link(self.source / "chain", "weights")
        link(self.source / "above", "..")
        link(self.source / "round", "round")
        self.assertEqual(self.send(says="a loop")["replaced"], [])
        self.assertFalse((self.there / "weights").is_symlink())
        for name, text in {"chain": "real", "models--a/snapshots/1/original/x": "cc"}.items():
            self.assertEqual((self.there / name).read_text(), text)
        for name, target in {
            "models--a/snapshots/1/model.bin": "../../blobs/bb",
            "models--a/back": "..",
            "sub/absolute": "file",
            "out and in": "sub/file",
            "above": "..",
            "round": "round",
        }.items():
            self.assertEqual(os.readlink(self.there / name), target)

    def test_what_is_of_another_kind_is_left_and_the_rest_is_copied(self):
        for name in ("file", "folder/a", "plain", "was dangling", "pipe"):
            write(self.source / name, "source")
        link(self.source / "unmounted", "/mnt/absent/weights")
        link(self.source / "link to file", "plain")
        link(self.source / "link to folder", "plain")
        for name in ("file/a", "folder", "unmounted", "link to file", "link to folder/a"):
            write(self.there / name, "mine", age=100)
        os.mkfifo(self.there / "pipe")
        link(self.there / "was dangling", "/mnt/absent/weights")
        mine = texts(self.there)
        node = self.send(status=1)
        lasting = {"file", "folder", "unmounted", "link to folder", "pipe"}
        self.assertEqual(set(node["left"]), lasting | {"link to file"})
        self.assertEqual(names(node["replaced"]), ["was dangling"])
        self.assertEqual(texts(self.there), mine | {"plain": "source", "was dangling": "source"})
        self.assertEqual(set(self.send("--force", status=1)["left"]), lasting)

    def test_a_nodes_own_link_to_another_disk_stays(self):
        link(self.source / "big", write(self.folder / "other/weights", "same").parent)
        link(self.there / "big", write(self.folder / "node1/nvme/weights", "same", 100).parent)
        self.assertEqual(self.send()["written_bytes"], 0)
        write(self.folder / "other/more", "new")
        self.send("--force", status=1, says="by its own name")
        self.assertEqual(texts(self.there / "big"), {"weights": "same"})

    def test_links_that_depend_on_what_is_replaced_end_right_or_are_listed(self):
        write(self.source / "mended", "new")
        link(self.source / "to mended", "mended")
        link(self.there / "mended", "/mnt/absent")
        write(self.source / "base", "new")
        write(self.source / "alias", "old")
        write(self.there / "base", "old", age=100)
        link(self.there / "alias", "base", age=100)
        link(self.source / "data", "base")
        link(self.there / "data", write(self.folder / "nvme/set", "mine").parent, age=100)
        self.assertEqual(set(self.send(status=1)["left"]), {"alias", "data"})
        self.assertEqual((self.there / "to mended").read_text(), "new")
        self.assertEqual((self.there / "data/set").read_text(), "mine")

    def test_a_link_to_a_disk_that_is_not_mounted_stays(self):
        write(self.source / "runs/last.pt", "new")
        write(self.source / "a/weights/1", "new")
        link(self.there / "runs", self.folder / "unmounted/runs")
        link(self.there / "a/weights", "../../unmounted/weights")
        self.assertEqual(set(self.send(status=1)["left"]), {"runs", "weights"})
        self.assertEqual(texts(self.there), {})
        self.send("--force")
        self.assert_alike("node1")

    def test_a_dry_run_foresees_what_depends_on_the_rest_of_the_copy(self):
        for revision, folder, age in (("old", self.there, 100), ("new", self.source, 0)):
            write(folder / "refs/main", revision, age)
            write(folder / revision / "blob", revision, age)
            link(folder / "snapshots" / revision / "model", f"../../{revision}/blob", age)
            link(folder / "latest", f"snapshots/{revision}/model", age)
            write(folder / "base", revision, age)
        link(self.there / "new", self.folder / "unmounted/new")
        # The node's copy of this is a link to a file that is to be replaced.
        write(self.source / "tuned", "old", age=100)
        link(self.there / "tuned", "base", age=100)
        link(self.source / "runs/best", "../base")
        plan = self.send("--dry-run", status=1)
        self.assertEqual(names(plan.pop("added")), ["best"])
        self.assertEqual(self.send(status=1), plan)
        self.assertEqual(set(plan["left"]), {"new", "main", "latest", "tuned"})
        self.assertEqual(names(plan["replaced"]), ["base"])

    def test_newer_and_edited_files_are_left_unless_forced(self):
        for name in ("edited", "untouched"):
            write(self.source / name, "first", age=900)
        self.send()
        write(self.there / "edited", "mine", age=800)
        write(self.there / "last.pt", "step 900")
        write(self.there / "older", "step 1", age=800)
        for name in ("edited", "untouched", "last.pt", "older", "new"):
            write(self.source / name, "step 100", age=100)
        link(self.source / "latest", "older", age=100)
        link(self.there / "latest", "last.pt")
        before = describe(self.there)
        plan = self.send("--dry-run", status=1)
        self.assertEqual(describe(self.there), before)
        self.assertEqual(names(plan.pop("added")), ["new"])

        self.assertEqual(self.send(status=1, says="add --force"), plan)
        self.assertEqual(set(plan["left"]), {"edited", "last.pt", "latest"})
        self.assertEqual(names(plan["replaced"]), ["older", "untouched"])
        self.assertEqual((self.there / "latest").read_text(), "step 900")
        self.assertEqual((self.there / "edited").read_text(), "mine")
        forced = self.braid("cp", "-rf", "source", "disk/model", *on("node1", rsh=self.rsh))
        self.assertRegex(forced.stdout, r"replaced \S+/last.pt")
        self.assert_alike("node1")

    def test_a_slow_clock_does_not_make_a_newer_file_older(self):
        write(self.source / "last.pt", "step 100", age=600)
        write(self.there / "last.pt", "step 900", age=3600)
        slow = f"export LD_PRELOAD={BUILD}/tests/libdaily_slow_clock.so"
        self.rsh = str(self.script("slow", f'exec {self.rsh} "$1" "{slow}; $2"'))
        self.send(status=1, says="s behind")
        self.assertEqual(texts(self.there), {"last.pt": "step 900"})

    def test_one_model_is_not_poured_over_another(self):
        write(self.source / "config.json", "llama", age=100)
        qwen = write(self.folder / "qwen/config.json", "qwen3").parent
        write(qwen / "shard-9", "qwen3")
        self.send(nodes=["node0"])
        for alike_in_time in (False, True):
            if alike_in_time:
                moment = (self.source / "config.json").stat().st_mtime_ns
                os.utime(qwen / "config.json", ns=(moment, moment))
            self.send(source=qwen, nodes=["node0", "node1"], status=1, says="disk/model/qwen")
            self.assertEqual(os.listdir(self.at("node0")), ["config.json"])
            self.assertEqual(texts(self.at("node0")), {"config.json": "llama"})
            self.assertFalse(self.there.exists())
        self.assertRegex(self.said, "came from .*/source")
        self.send("--force", source=qwen, nodes=["node0"])
        self.assertEqual(texts(self.at("node0")), texts(qwen))

    def test_a_copy_may_be_edited_here_and_sent_on(self):
        write(self.source / "config.json", "first", age=100)
        self.send(nodes=["node0", "node1"])
        write(self.at("node0") / "config.json", "second")
        # From here on, this machine sees its own disk where the other node does.
        subprocess.run(["mount", "--bind", "node0", "disk"], cwd=self.folder, check=True)
        self.addCleanup(subprocess.run, ["umount", self.folder / "disk"], check=True)
        self.send(source="disk/model")
        self.assertEqual(texts(self.there), {"config.json": "second"})

    def test_a_source_inside_dest_is_not_written(self):
        write(self.source / "setup.py", "outer", age=100)
        write(self.source / "source/setup.py", "inner")
        before = describe(self.source)
        self.send("--force", to=".", status=1, says="is the source itself")
        self.assertEqual(describe(self.source), before)

    def test_old_files_stay_until_all_has_arrived_and_one_written_meanwhile_for_good(self):
        for name in ("a", "b"):
            write(self.there / name, "old", age=100)
            write(self.source / name, "new")
        (self.source / "c").write_bytes(random.randbytes(8 * BLOCK))
        job = self.start(*self.words(nodes=["node1"]))
        wait_until(lambda: len(list(self.there.glob(".braid-partial/" + "?" * 32))) == 3)
        self.assertEqual((self.there / "a").read_text(), "old")
        write(self.there / "b", "checkpoint")
        self.finish(job, 1, "b was written on this node during the copy")
        self.assertEqual([(self.there / name).read_text() for name in "ab"], ["new", "checkpoint"])

    def test_patterns_choose_the_links_of_a_cache_and_with_them_the_blobs(self):
        self.make_hub(self.source / "m")
        for blob in ("aa", "bb"):
            self.share_blob(self.source / "m", blob)
        wanted = dict.fromkeys(
            ["blobs/aa/hash", "m/blobs/aa", "m/snapshots/1/model.safetensors"], "aa"
        )
        wanted["m/refs/main"] = "1"
        self.send("--exclude=*.bin", "--exclude=original/", "--exclude=typo", says="typo matches")
        self.assertEqual(texts(self.there), wanted)
        self.send("--include=/m/refs", "--include=*/snapshots/*/*.safetensors", to="disk/some")
        self.assertEqual(texts(self.folder / "node1/some"), wanted)

    def test_a_cache_keeps_its_old_revision_until_the_new_one_is_whole(self):
        self.make_hub(self.source)
        write(self.there / "refs/main", "0", age=100)
        self.send("--exclude=/blobs/aa", status=1, says="would name a snapshot that lacks files")
        self.assertEqual((self.there / "refs/main").read_text(), "0")
        self.assertFalse((self.there / "snapshots/1/model.safetensors").is_symlink())

    def test_operands_mean_what_they_do_for_cp_or_get_a_message(self):
        write(self.folder / "one.txt", "one")
        self.send(source="one.txt", to="disk/two.txt")
        (self.folder / "node0/notes").mkdir()
        self.send(source="one.txt", to="disk/notes", nodes=["node0", "node1"])
        self.assertEqual(texts(self.folder / "node1"), {"two.txt": "one", "notes/one.txt": "one"})
        for words, says in (
            (["source", "spark2:proj"], "`braid cp source '~/proj' --hosts spark2`"),
            (["source", "me@spark2:/data/"], "`braid cp source /data/source --hosts me@spark2`"),
            (["spark2:proj", "."], "on the node that has it"),
            (["one.txt", "source", "disk"], "give one SOURCE"),
        ):
            self.braid("cp", *words, *on("node1"), status=2, says=says)


if __name__ == "__main__":
    main_in_lab("pair", "--rate", "100M")
