"""A source, and a disk for each node of a lab, for the tests of `braid cp`."""

import hashlib
import os
import random

from user import Case, on

BLOCK = 4 << 20
OTHERS = ["node1", "node2", "node3"]


def describe(root):
    def one(path):
        status = path.lstat()
        if path.is_symlink():
            return os.readlink(path)
        content = path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()
        return oct(status.st_mode), status.st_mtime_ns, content

    return {str(path.relative_to(root)): one(path) for path in [root, *root.rglob("*")]}


class Disks(Case):
    """Each node sees a folder of its own at `disk`."""

    def setUp(self):
        super().setUp()
        for name in ("source", "disk", "node0", *OTHERS):
            (self.folder / name).mkdir()
        self.source = self.folder / "source"
        line = f"mount --bind {self.folder}/$1 {self.folder}/disk; $2"
        self.rsh = str(self.script("rsh", f'exec braid lab exec "$1" "{line}"'))

    def put(self, name, size, mode=0o644):
        path = self.source / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(random.randbytes(size))
        path.chmod(mode)
        return path

    def words(self, *flags, nodes=OTHERS, source="source", to="disk/model"):
        return ["cp", source, to, "--json", *on(*nodes, rsh=self.rsh), *flags]

    def copy(self, *flags, **choices):
        return self.report(*self.words(*flags, **choices))

    def at(self, node):
        return self.folder / node / "model"

    def assert_alike(self, *nodes):
        for node in nodes or OTHERS:
            self.assertEqual(describe(self.at(node)), describe(self.source), node)

    def make_cache(self):
        self.put("blobs/aa", 2 * BLOCK + 5)
        (snapshot := self.source / "snapshots/1").mkdir(parents=True)
        (snapshot / "model.safetensors").symlink_to("../../blobs/aa")
        return snapshot
