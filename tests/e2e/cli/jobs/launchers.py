"""`braid bench` under Braid's launcher and others. ecosystem/ tries the real torchrun and Slurm."""

import json
import os

from user import BRAID, NODES, Case, main_in_lab, on

BENCH = ["bench", "all_reduce", "--sizes", "1K,64K", "--iters", "2", "-w", "0", "--json"]


class BenchCase(Case):
    def key(self):
        """Another launcher's ranks meet on the management network, and so need one."""
        path = self.folder / "cluster.key"
        if not path.exists():
            path.touch(0o600)
            path.write_text(f"braid-key-1 {'5e' * 32}\n")
        return path

    def assert_ran_on(self, report, hosts):
        self.assertEqual([rank["host"] for rank in report["members"]], hosts)
        self.assertEqual(report["wrong"], 0)


class Launchers(BenchCase):
    def test_hosts_need_no_shared_file(self):
        (self.folder / "hosts").write_text("node1 slots=2\nnode3\n")
        report = self.report(*BENCH, "--hostfile", "hosts", "--rsh", "cd /; braid lab exec")
        self.assert_ran_on(report, ["node1", "node1", "node3"])
        self.braid(*BENCH, *on(), "-n", "2", status=2, says="cannot go with -n")

    def test_hosts_need_no_copy_of_a_models_file(self):
        (self.folder / "shape.json").write_text('{"n_embd": 24, "torch_dtype": "float16"}')
        steps = ["pipeline_parallel", "--model", "shape.json", "--decode", "1", "--iters", "2"]
        # The lab's nodes share their files, so this one is removed before any node is reached.
        hosts = [
            "--hosts",
            "node1,node2",
            "--rsh",
            "rm -f shape.json; braid lab exec",
            "--json-lines",
        ]
        out = self.braid("bench", *hosts, *steps, "--then", *steps, "--hidden", "32").stdout
        lines = [json.loads(line) for line in out.splitlines()]
        shapes = [(line["model"]["type"], line["model"]["hidden"]) for line in lines[::2]]
        self.assertEqual(shapes, [("half", 24), ("half", 32)])
        self.assertEqual([line["wrong"] for line in lines[1::2]], [0, 0])

    def test_hosts_after_then_give_the_ranks_of_every_section(self):
        first = ["bench", "reduce", "--sizes", "1K", "--json-lines", "-r"]
        rest = ["--then", "gather", "--sizes", "1K", *on("node0", "node1", "node2")]
        lines = [json.loads(line) for line in self.braid(*first, "2", *rest).stdout.splitlines()]
        self.assertEqual((lines[0]["ranks"], lines[1]["root"], lines[2]["ranks"]), (3, 2, 3))
        self.braid(*first, "3", *rest, status=2, says="the ranks are 0 to 2")

    def test_under_braid_run(self):
        self.assert_ran_on(self.report("run", *on(), "--no-labels", "braid", *BENCH), NODES)

    def test_under_open_mpi(self):
        agent = self.script("agent", 'exec braid lab exec "$@"')
        flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
        self.assert_ran_on(self.report(*flags, BRAID, *BENCH, program="mpirun"), ["node0"] * 2)
        flags += ["--mca", "plm_rsh_agent", agent, "--mca", "oob_tcp_if_include", "enP7s7"]
        flags += ["-H", "node1,node3", "-x", f"BRAID_KEY_FILE={self.key()}"]
        done = self.start(*flags, "-x", "MASTER_ADDR=node1", BRAID, *BENCH, program="mpirun")
        self.assert_ran_on(json.loads(self.finish(done).stdout), ["node1", "node3"])

    def as_slurm(self, rank, *flags):
        step = {"STEP_NUM_TASKS": 2, "STEP_NODELIST": "node[1-2]", "STEP_TASKS_PER_NODE": "1(x2)"}
        step |= {"PROCID": rank, "NODEID": rank, "LOCALID": 0, "JOB_ID": 5}
        settings = {f"SLURM_{name}": value for name, value in step.items()}
        settings["BRAID_KEY_FILE"] = self.key()
        return self.start("lab", "exec", f"node{rank + 1}", BRAID, *BENCH, *flags, **settings)

    def test_slurms_variables_say_where_to_meet(self):
        first, second = self.as_slurm(0), self.as_slurm(1)
        self.assert_ran_on(json.loads(self.finish(first).stdout), ["node1", "node2"])
        self.finish(second)

    def test_ranks_with_other_flags_are_refused(self):
        first, second = self.as_slurm(0), self.as_slurm(1, "-c", "2")
        self.finish(first, 2, "rank 1 was given other flags")
        self.assertNotEqual(second.wait(), 0)


if __name__ == "__main__":
    os.environ.pop("BRAID_LAB_SCRATCH", None)
    main_in_lab("ring:4")
