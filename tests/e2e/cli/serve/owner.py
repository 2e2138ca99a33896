"""An owner at node0 of a lab. Each node has a home of its own, and says it has a GB10's memory."""

import os
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[3]
sys.path += [str(TESTS / "support"), str(TESTS / "e2e/cli/jobs")]

import user  # noqa: E402
from hub import SHARDS, TINY, Hub, answer_of, commit_of, entry_of  # noqa: E402

__all__ = ["GIB", "SHARDS", "TINY", "Case", "answer_of", "commit_of", "entry_of", "user"]

GIB = 1 << 30


class Case(user.Case):
    def setUp(self):
        super().setUp()
        self.hub = Hub({"test/Tiny": dict(TINY)})
        self.addCleanup(self.hub.close)
        self.script("bin/nvidia-smi", "echo '[N/A], [N/A]'")
        self.script("bin/vllm", f'exec {sys.executable} -SB {TESTS}/support/engine.py "$@"')
        enter = f"export HOME={self.folder}/$1 BRAID_ROOT={self.folder}/$1/root; $2"
        self.rsh = self.script("rsh", f'exec braid lab exec "$1" "{enter}"')
        for number in range(6):
            self.set_memory(f"node{number}")

    def set_memory(self, node, available=116, free=116):
        proc = self.folder / node / "root/proc"
        (proc / "sys/vm").mkdir(parents=True, exist_ok=True)
        (proc / "sys/vm/drop_caches").write_text("")
        sizes = {"MemTotal": 120, "MemFree": free, "MemAvailable": available}
        (proc / "meminfo").write_text("".join(f"{n}: {s << 20} kB\n" for n, s in sizes.items()))

    def cache(self, node):
        return self.folder / node / ".cache/huggingface/hub"

    def on(self, nodes):
        return user.on(*(f"node{number}" for number in nodes), rsh=str(self.rsh))

    def settings(self):
        hidden = {name: "" for name in os.environ if name.startswith(("HF_", "HUGGING", "XDG_"))}
        return hidden | {
            "HOME": self.folder / "node0",
            "BRAID_ROOT": self.folder / "node0/root",
            "BRAID_STATE_DIR": "",
            "PATH": f"{self.folder}/bin:{os.environ['PATH']}",
            "HF_ENDPOINT": self.hub.url,
        }

    def braid(self, *words, **more):
        return super().braid(*words, **(self.settings() | more))

    def serve(self, *words, nodes="01", **more):
        return self.braid("serve", "--no-container", *self.on(nodes), *words, **more)

    def plan(self, *words, nodes="01", **more):
        flags = ["--no-container", "--dry-run", "--json", *self.on(nodes)]
        return self.report("serve", *flags, *words, **more)

    def write_model(self, folder, files=TINY):
        for path, content in files.items():
            if isinstance(content, bytes):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(content)
        return folder
