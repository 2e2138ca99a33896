"""`braid serve` from a hub, the cache or a folder to an answer, with no container."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

from owner import SHARDS, TINY, Case, answer_of, commit_of, user

FIRST, SECOND = SHARDS
SNAPSHOT = f"models--test--Tiny/snapshots/{commit_of(TINY)}"
NEEDED = {path: content for path, content in TINY.items() if isinstance(content, bytes)}


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def shell(line):
    return subprocess.run(line, shell=True, capture_output=True, text=True, check=True).stdout


def answer_to(done):
    """Runs the line of curl that was printed."""
    (line,) = re.findall(r"^  (curl .*)", done.stdout, re.MULTILINE)
    return json.loads(shell(line))["choices"][0]["text"]


class Models(Case):
    def serve(self, *words, nodes="01", status=0, **more):
        if status == 0:
            self.addCleanup(self.braid, "stop", "--all", *self.on(nodes))
        return super().serve(*words, nodes=nodes, status=status, **more)

    def test_a_model_is_fetched_once_and_then_served_offline(self):
        self.set_memory("node1", free=20)
        self.hub.token = "hf_secret"
        self.serve("test/Tiny", status=1, says="set HF_TOKEN for a gated or private one")
        done = self.serve("https://huggingface.co/test/Tiny", HF_TOKEN="hf_secret")
        self.assertIn("test/Tiny answers at http://127.0.0.1:8000/v1\n", done.stdout)
        self.assertEqual(answer_to(done), answer_of(2))
        for node, dropped in (("node0", ""), ("node1", "1\n")):
            self.assertEqual(files_in(self.cache(node) / SNAPSHOT), NEEDED)
            self.assertTrue((self.cache(node) / SNAPSHOT / FIRST).is_symlink())
            ref = self.cache(node) / "models--test--Tiny/refs/main"
            self.assertEqual(ref.read_text(), commit_of(TINY))
            caches = self.folder / node / "root/proc/sys/vm/drop_caches"
            self.assertEqual(caches.read_text(), dropped)
        weights = sorted(each for each in self.hub.fetched if each[0] in SHARDS)
        self.assertEqual(weights, [(FIRST, 0), (SECOND, 0)])
        self.assertEqual(shell(f"grep -rls hf_secre[t] {self.folder} /proc/*/cmdline; :"), "")

        self.hub.close()
        for folder in (SNAPSHOT, "models--test--Tiny"):
            plan = self.plan(self.cache("node0") / folder)
            self.assertEqual((plan["model"], plan["commit"]), ("test/Tiny", commit_of(TINY)))
        model = self.cache("node1") / "models--test--Tiny"
        model.symlink_to(shutil.move(model, self.folder))
        again = self.serve("test/Tiny", "--", "-pp", "2", says="taking the model from the cache")
        self.assertIn("it replaces the one that is running", again.stderr)
        self.assertNotIn("sending", again.stderr)
        self.assertEqual(
            (self.folder / "node1/.cache/braid/serve/tiny/model").readlink(), self.folder
        )
        self.assertEqual(answer_to(again), answer_of(2))

    def test_a_folder_is_copied_beside_another_nodes_own_and_the_lan_needs_the_key(self):
        self.write_model(self.folder / "node0/my {rank}")
        theirs = self.write_model(self.folder / "node1/my {rank}", NEEDED | {FIRST: b"other work"})
        done = self.serve(self.folder / "node0/my {rank}", "--lan")
        self.assertEqual(answer_to(done), answer_of(2))
        self.assertEqual((theirs / FIRST).read_bytes(), b"other work")

        file = self.folder / "node0/.config/braid/api.key"
        key = file.read_text().strip()
        self.assertEqual(file.stat().st_mode & 0o777, 0o600)
        log = self.braid("logs", "my--rank-", *self.on("01")).stdout
        self.assertIn("key: ", log)
        self.assertNotIn(key, log + done.stdout + done.stderr)
        self.assertEqual(shell(f"grep -lsFf {file} /proc/[0-9]*/cmdline; :"), "")
        (origin,) = re.findall(r"answers at (http://[\d.]+:8000)/v1", done.stdout)
        for path, status in (("v1/completions", "401"), ("invocations", "401"), ("health", "200")):
            line = f"curl -so /dev/null -w %{{http_code}} {origin}/{path} -d {{}}"
            self.assertEqual(self.braid("lab", "exec", "node1", line).stdout, status)

    def test_no_node_loads_a_shard_that_the_folder_no_longer_has(self):
        ours, theirs = self.folder / "node0/tuned", self.folder / "node1/tuned"
        shutil.copytree(self.write_model(ours), theirs)
        self.assertEqual(self.plan(ours)["nodes"][1]["root"], str(theirs))
        for name in (*SHARDS, "model.safetensors.index.json"):
            (ours / name).unlink()
        (ours / "model.safetensors").write_bytes(b"".join(SHARDS.values()))
        shutil.copy2(ours / "model.safetensors", theirs)
        copy = Path(self.plan(ours)["nodes"][1]["root"])
        self.write_model(copy.with_name("earlier"))
        self.assertEqual(answer_to(self.serve(ours)), answer_of(2))
        self.assertEqual(list(copy.parent.iterdir()), [copy])

        # Nor does a restart mix the head's new weights with the other node's copy.
        (ours / "model.safetensors").write_bytes(b"trained again")
        os.kill(max(user.processes("--headless")), signal.SIGKILL)

        def outcome():
            (job,) = self.report("status", "--json", "tuned")["jobs"]
            return job["obstacle"] or (job["restarts"] and "it has started")

        self.assertIn("weights on node0 have changed", user.wait_until(outcome))

    def test_a_download_resumes_and_is_checked_and_an_engines_failure_is_told(self):
        self.hub.models["test/Tiny"] = {path: NEEDED[path] for path in ("config.json", *SHARDS)}
        self.hub.spoil = lambda path, sent: sent[::-1] if path == SECOND else sent
        self.serve("test/Tiny", nodes="0", status=1, says=f"{SECOND}: what came does not match")
        self.assertEqual(list(self.cache("node0").glob("*/snapshots")), [])

        self.hub.fetched.clear()
        self.hub.spoil = lambda path, sent: sent[:200_000]
        done = self.serve("test/Tiny", "--", "--bogus", nodes="0", status=1)
        self.assertEqual([at for path, at in self.hub.fetched if path == SECOND], [0, 200_000])
        self.assertIn("unrecognized arguments: --bogus", done.stderr)
        self.assertEqual(done.stdout, "")
        self.serve("test/Tiny", "--memory-floor=117G", nodes="0", status=1, says="floor is 117 GiB")

    def test_a_model_that_is_not_whole_is_named(self):
        folder = self.folder / "model"
        for change, status, says in (
            ((folder / SECOND).unlink, 1, f"it lacks {SECOND}"),
            ((folder / "config.json").unlink, 1, "no config.json"),
            (lambda: (folder / "config.json").write_text("{"), 2, "is not JSON"),
            (lambda: (folder / "config.json").write_text("{}"), 1, "no number of layers"),
            (lambda: (folder / FIRST).write_text("version https://git-lfs"), 1, "git lfs pull"),
            (lambda: (folder / "link").symlink_to(self.rsh), 1, "leads out of its folder"),
            (lambda: [os.rename(folder / s, folder / f"{s}.gguf") for s in SHARDS], 1, "GGUF"),
        ):
            self.write_model(folder)
            change()
            self.serve(folder, nodes="0", status=status, says=says)
            shutil.rmtree(folder)

    def test_a_hubs_file_cannot_leave_the_cache(self):
        self.hub.models["test/Tiny"]["../../../../outside"] = b"text"
        self.serve("test/Tiny", nodes="0", status=1, says="the entry for '../../../../outside'")


if __name__ == "__main__":
    user.main_in_lab("pair")
