"""`braid cp` as an ordinary user: among root's files, on other disks, and with real Docker."""

import re

from rig import HOME, REGISTRY, Case, main

HUB = f"{HOME}/.cache/huggingface/hub"
# As huggingface_hub lays a model out.
DOWNLOAD = """download() {
    m=$1/models--$2; mkdir -p $m/blobs $m/refs $m/snapshots/$3 $1/.locks/models--$2
    echo $2 $3 >$m/blobs/b$3; touch $1/.locks/models--$2/b$3.lock; printf $3 >$m/refs/main
    ln -s ../../blobs/b$3 $m/snapshots/$3/weights
}
"""


class Copies(Case):
    @classmethod
    def setUpClass(cls):
        cls.spark1, cls.spark2 = cls.boot_for_class("nvidia-pair").nodes
        cls.spark1.load_image()

    def cp(self, words, **expected):
        return self.spark1.run(f"braid cp {words} --hosts spark2", **expected)

    def cure(self, said):
        """Runs each command that was advised, on its node."""
        for report in said.split("braid cp: on ")[1:]:
            node = self.spark1 if report.startswith("spark1") else self.spark2
            for command in re.findall("[Rr]un there: (.*)", report):
                node.talk(command)

    def load(self, model):
        folder = f"{HUB}/models--{model}"
        return self.spark2.run(f"cat {folder}/snapshots/$(cat {folder}/refs/main)/weights").stdout

    def test_roots_files_in_the_cache_are_listed_with_a_cure_that_works(self):
        self.spark1.run(f"{DOWNLOAD} for m in free closed shared; do download {HUB} $m 1; done")
        self.cp(f"{HUB} {HUB} --exclude models--shared")
        as_root = f"umask 077; download {HUB} closed 2; chmod -R a+rX {HUB}/*closed/snapshots"
        self.spark1.root(DOWNLOAD + as_root)
        self.spark1.run(f"{DOWNLOAD} download {HUB} free 2")
        self.spark2.root(f"{DOWNLOAD} download {HUB} shared 0")

        said = self.cp(f"{HUB} {HUB}", status=1).stderr
        for path in ("closed/b2.lock", "closed/blobs/b2", "shared/blobs"):
            self.assertIn(f"models--{path} belongs to root", said)
        self.assertEqual(
            [self.load(model) for model in ("free", "closed", "shared")],
            ["free 2\n", "closed 1\n", "shared 0\n"],
        )
        self.cure(said)
        self.cp(f"{HUB} {HUB} --force")
        self.assertEqual([self.load("closed"), self.load("shared")], ["closed 2\n", "shared 1\n"])

    def test_a_dest_of_roots_is_cured_by_no_more_than_it_needs(self):
        self.spark1.write("small/file", "one")
        self.spark2.root(f"mkdir -p {HOME}/by-docker/hub")
        for dest in ("/opt/models/small", f"{HOME}/by-docker/hub/small"):
            self.cure(self.cp(f"small {dest}", status=1, says="belongs to root").stderr)
            self.cp(f"small {dest}")
            self.assertEqual(self.spark2.read(f"{dest}/file"), "one")
        self.assertEqual(self.spark2.run("stat -c %U /opt /opt/models").stdout, "root\nroot\n")

    def test_read_only_files_keep_their_modes_and_their_records(self):
        for name in ("llama", "qwen"):
            self.spark1.run(f"mkdir -p {name}/in; echo {name} >{name}/in/f; chmod -R a-w {name}")
        self.cp("llama models")
        self.spark1.run("chmod u+w llama/in/f; echo more >>llama/in/f; chmod u-w llama/in/f")
        self.cp("llama models", says=f"replaced {HOME}/models/in/f")
        self.cp("qwen models", status=1, says=f"came from spark1:{HOME}/llama")
        modes = self.spark2.run("cd models; stat -c %a . in in/f; ls -A; cat in/f").stdout
        self.assertEqual(modes.split(), ["555", "555", "444", "in", "llama", "more"])

    def test_a_disk_that_keeps_no_records_and_one_below_dest_lose_nothing(self):
        self.spark2.run("mkdir -p data/usb")
        self.spark2.root(f"mount -t ramfs -o mode=777 usb {HOME}/data/usb")
        self.spark1.write("data/usb/file", "one")
        self.cp("data data", status=1, says="usb is another disk")
        self.cp("data/usb data/usb")
        self.cp("data data", says="up to date")
        self.spark1.write("data/usb/file", "two")
        self.cp("data/usb data/usb", status=1, says="no extended attributes")
        self.assertEqual(self.spark2.read("data/usb/file"), "one")

    def test_an_image_that_is_pinned_by_digest_is_sent_once_and_runs_by_that_name(self):
        pinned = self.spark1.push_image()
        self.assertIn("@sha256:", pinned)
        self.cp(f"--image {pinned} --dry-run", says="would load")
        self.assertEqual(self.spark2.run(f"docker images -q {REGISTRY}/python").stdout, "")
        self.cp(f"--image {pinned}", says="loaded")
        self.cp(f"--image {pinned.replace('@', ':test@')}", says="up to date")
        flags = f"--docker {pinned} -v {HOME}/fresh/cache:/root/.cache"
        ran = self.spark1.run(f"braid run --hosts spark1,spark2 {flags} -- echo hello")
        self.assertEqual(ran.stdout.count("hello"), 2)
        # The mount has not left the worker a cache of root's.
        self.spark1.write("fresh/cache/hub/file", "one")
        self.cp("fresh fresh")

    def test_only_the_named_tag_moves_and_the_image_that_had_it_stays(self):
        def make(node, name, text):
            line = f"echo {text} >text; tar -c text | docker import - {name}"
            return node.run(line).stdout.strip()

        old, other = (make(self.spark2, f"tiny:{tag}", tag) for tag in ("latest", "other"))
        new, _ = (make(self.spark1, f"tiny:{tag}", "new" + tag) for tag in ("latest", "other"))
        self.cp("--image tiny", says=f"stays as {old[:19]}")
        found = self.spark2.run(f"docker inspect -f {{{{.Id}}}} tiny tiny:other {old}").stdout
        self.assertEqual(found.split(), [new, other, old])


if __name__ == "__main__":
    main()
