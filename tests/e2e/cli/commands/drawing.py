"""`bench/figures` keeps what each run measured, and draws the figures that it is given."""

import json
import shutil
import sys
import tempfile
import unittest
from pathlib import Path

from command import BUILD, LIBRARY, SANITIZED, Case, reason_for_no_lab

ROOT = Path(__file__).resolve().parents[4]
sys.path.append(str(ROOT / "bench"))
import figures_profiles as profiles  # noqa: E402
import figures_rdma as rdma  # noqa: E402
import figures_rdma_tables as tables  # noqa: E402
import figures_verdicts as verdicts  # noqa: E402
from figures_parts import Setup  # noqa: E402


def part(*lines):
    return {"machine": "a test", "date": "2000-01-01", "lines": lines}


def product(beside):
    line = {"product": "Braid", "side": 8192, "alone": 100, "beside": beside, "covered": True}
    return {"product": part(line)}


class Drawing(Case):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        (self.folder / "docs").mkdir()
        for name in ("docs/performance.md", "README.md"):
            shutil.copy(ROOT / name, self.folder / name)
        self.page = self.folder / "docs/performance.md"

    def draw(self, parts, **expected):
        file = self.folder / "new.json"
        file.write_text(json.dumps(parts))
        self.braid("--page", self.page, "--draw", file, program=ROOT / "bench/figures", **expected)
        return self.page.read_text()

    def test_a_part_stands_until_it_is_measured_again(self):
        self.assertIn("| Braid | 100 | 61 | 61% |", self.draw(product(61)))
        self.assertIn("| Braid | 100 | 61 | 61% |", self.draw({"floors": part()}))
        page = self.draw(product(62))
        self.assertIn("| Braid | 100 | 62 | 62% |", page)
        self.assertIn("`product`, `floors`", page)

    def test_a_column_with_no_figure_is_left_out(self):
        parts = product(61)
        self.assertNotIn("Blocks x threads", self.draw(parts))
        kernel = {"kernel": "Braid", "size": 1 << 20, "blocks": 4, "threads": 5, "registers": 6}
        parts["product"]["lines"] += (kernel,)
        self.assertIn("Blocks x threads", self.draw(parts))

    def test_no_figures_leave_the_page_alone(self):
        before = self.page.read_text()
        self.assertEqual(self.draw({}, status=1, says="no figures to draw"), before)
        smoke = {"rdma-pair": part() | {"smoke": True}}
        self.assertEqual(self.draw(smoke, status=1, says="too brief"), before)
        self.assertEqual(self.draw({"vlm": part()}, status=1, says="called 'vlm'"), before)

    def test_vllm_reaches_the_readme_beside_nccls_best_in_each_row(self):
        def served(library, speed, prefill):
            figures = {"tokens_per_second": {"1": speed}, "prefill_ms": {"512": prefill}}
            return {"library": library, "settings": {}} | figures

        runs = [served("Braid 9", 300, 20), served("NCCL 9", 200, 30), served("NCCL 9", 100, 25)]
        runs.append({"library": "NCCL", "fault": "it hung in /some/folder/lib.so\nA long log"})
        about = part() | {"vllm": "0.1", "model": "a toy", "pcie_rate": "1G"}
        page = self.draw({"vllm-pair": about | {"runs": runs}})
        for text in (page, (self.folder / "README.md").read_text()):
            self.assertIn("| Tokens a second, batch of 1 | 300 / 200 |", text)
            self.assertIn("| Prefill of 512 tokens, ms | 20.0 / 25.0 |", text)
            self.assertIn("serving a toy: a test, with each PCIe link at 1G", text)
        self.assertIn(
            '"it hung in lib.so"', (self.page.parent / "figures/measured.json").read_text()
        )


def run(tuning, time_of, sizes=rdma.SMALL + rdma.LARGE, **more):
    times = {str(size): time_of(size) for size in sizes}
    return {"label": "NCCL", "tuning": tuning, "all_reduce": times, "steps": {}} | more


class RdmaTables(unittest.TestCase):
    OWN = run(None, lambda _: 10)

    def speeds(self, topology, *runs):
        return [row[1] for row in tables.headline({f"rdma-{topology}": {"runs": runs}})[1]]

    def test_nccl_gets_its_best_run_at_each_size(self):
        lean = run("lean", lambda size: 20 if size <= 64 << 10 else 90, rdma.SMALL, fault="late")
        wrong_wire = run("simple", lambda _: 1, discarded="by IP")
        runs = (self.OWN, run("plain", lambda _: 30), lean, wrong_wire)
        self.assertEqual(self.speeds("pair", *runs), ["2.00", "3.00", "3.00"])

    def test_a_range_that_lacks_a_size_has_no_mean(self):
        rival = run("plain", lambda _: 5, rdma.SMALL[:-1])
        self.assertEqual(self.speeds("pair", self.OWN, rival), ["0.50", "-", "-"])

    def test_nccl_over_sockets_is_shown_only_for_want_of_rdma_and_gives_no_speed(self):
        runs = [self.OWN, run("unmixed+sockets", lambda _: 70), run("ring", None, (), fault="no")]
        heads, rows = tables.all_reduce({"rdma-ring:4": {"runs": runs}})
        self.assertEqual((heads[1], rows[0][1]), ("Ring of four (NCCL over 10 GbE)", "10.0 / 70.0"))
        self.assertEqual(self.speeds("ring:4", *runs), ["only Braid ran on RDMA"] * 3)
        self.assertEqual(self.speeds("ring:4", *runs, run("ring", lambda _: 80)), ["8.00"] * 3)

    def test_times_of_another_wire_or_library_are_discarded(self):
        setup = Setup(BUILD, "nccl", cpu=False, most=0, deadline=0)
        launch = rdma.Launch("pair", "nccl")
        sound = self.OWN | {"library": "NCCL 9", "sent": {"rdma": [900, 900], "ip": 10}}
        self.assertIsNone(rdma.reason_to_discard(launch, setup, sound))
        for change, says in (
            ({"sent": {"rdma": [900, 0], "ip": 900}}, "900 by IP"),
            ({"sent": None}, "no report"),
            ({"library": "Braid 9"}, "not NCCL"),
            ({"without_mps": True}, "without MPS"),
        ):
            self.assertIn(says, rdma.reason_to_discard(launch, setup, sound | change))


def timed(times, **more):
    return part(*({"size": size, "time_us": time} | more for size, time in times.items()))


class Targets(unittest.TestCase):
    def setUp(self):
        def whole(tuning, time):
            calls = {f"all_gather {size}": time for size in rdma.DECODE}
            return run(tuning, lambda _: time, calls=calls)

        self.own, self.rival = whole(None, 10), whole("unmixed", 30)
        self.parts = {"rdma-pair": {"runs": [self.own, self.rival]}}

    def row(self, work):
        (row,) = (row for row in verdicts.table(self.parts)[1] if row[0].startswith(work))
        return row[2], row[3].partition(":")[0]

    def test_nothing_is_met_without_all_its_figures(self):
        self.assertEqual({row[3] for row in verdicts.table({})[1]}, {"not measured"})
        self.assertEqual(self.row("Pair, 1 to")[1], "yes")
        del self.rival["calls"]["all_gather 4096"]
        self.assertEqual(self.row("Pair, 1 to")[1], "incomplete")

    def test_one_slow_point_is_named_and_profiled(self):
        self.assertEqual(self.row("Any operation")[1], "incomplete")
        self.own["calls"]["broadcast 1048576"], self.rival["calls"]["broadcast 1048576"] = 400, 300
        self.parts["wire"] = part({"half_gbit_per_second": {"least": 40, "most": 40}})
        measured, met = self.row("Any operation")
        self.assertIn("0.75 of NCCL's speed (Pair, `broadcast` of 1 MiB)", measured)
        self.assertEqual(met, "**no**")
        self.assertEqual(profiles.slow_points(self.parts)[1][0][1:4], ["400", "300", "105"])
        key = verdicts.all_points(self.parts)[0].key
        self.own |= {"copy_rate": 2000, "packed": {key: 0.5}}
        self.rival["copy_rate"] = 8000
        self.assertEqual(profiles.slow_points(self.parts)[1][0][-2:], ["262", "131"])

    def test_a_gather_is_held_against_an_exchange_of_each_ranks_share(self):
        self.parts["bare-pair"] = timed({512: 8} | dict.fromkeys(rdma.DECODE, 9))
        measured = "all-reduce +1.0 us; all-gather +1.0 to +2.0 us"
        self.assertEqual(self.row("Pair, beyond"), (measured, "**no**"))

    def test_a_small_calls_parts_add_up(self):
        self.parts |= {"nic-pair": timed({1024: 3}), "bare-pair": timed({1024: 4})}
        self.assertEqual(profiles.small_call(self.parts)[1][0][1:5], ["3.0", "1.0", "6.0", "10.0"])

    def test_a_gathers_floor_is_that_of_its_share(self):
        self.parts |= {"nic-pair": timed({512: 2, 1024: 3}), "bare-pair": timed({512: 3, 1024: 5})}
        row = profiles.small_call(self.parts)[1][-1]
        self.assertEqual(row[:5], ["Pair, 1 KiB, all-gather", "2.0", "1.0", "7.0", "10.0"])

    def test_a_decode_step_is_held_against_sums_of_its_own_size(self):
        step = "tensor_parallel decode 1"
        self.own |= {"steps": {step: 900}, "step_sizes": {step: [11, 0]}}
        self.rival["steps"] = {step: 1000}
        self.parts["bare-pair"] = timed({1024: 4, 4096: 7})
        (row,) = profiles.slow_points(self.parts)[1]
        self.assertEqual(row[4:6], ["100", "70.0"])

    def test_large_sums_are_held_against_both_halves_as_measured(self):
        self.parts["wire"] = part({"half_gbit_per_second": {"least": 30, "most": 34}})
        times = {size: size / 12000 for size in rdma.LARGE}
        self.parts["bf16-default"] = timed(times) | {"data": "noise"}
        self.assertEqual(self.row("Pair, bf16"), ("1.50 (1.50) times 8.0 GB/s, on noise", "yes"))
        self.parts["bf16-default"]["data"] = "Gaussian values"
        self.assertEqual(self.row("Pair, bf16")[1], "incomplete")
        self.parts["bf16-default"]["lines"][0]["time_us"] *= 1.2
        self.assertEqual(self.row("Pair, bf16")[1], "**no**")

    def test_a_wire_that_a_sum_outran_gives_way_to_the_slower_one(self):
        self.parts["wire"] = part({"half_gbit_per_second": {"least": 19.6, "most": 21.2}})
        self.parts["bf16-8bit"] = timed({16 << 20: 1413}, wire_bytes=8667157) | {"data": "noise"}
        self.assertEqual(self.row("The same, with `BRAID"), ("", "not measured"))
        self.parts["slow-wire"] = part({"half_gbit_per_second": {"least": 20, "most": 20}})
        self.parts["slow-bf16-8bit"] = timed({16 << 20: 1840}, wire_bytes=8667157) | {"data": "it"}
        measured = "1.82 (1.82) times 5.0 GB/s, on it"
        self.assertEqual(self.row("The same, with `BRAID"), (measured, "**no**"))

    def test_never_slower_needs_every_point_of_runs_that_ended_well(self):
        self.parts = {f"rdma-{each}": {"runs": [self.own, self.rival]} for each in rdma.TOPOLOGIES}
        self.assertEqual(self.row("Any operation")[1], "yes")
        self.own["fault"] = "a wrong result"
        self.assertEqual(self.row("Any operation")[1], "incomplete")
        del self.own["fault"], self.rival["calls"]["all_gather 4096"]
        self.assertEqual(self.row("Any operation")[1], "incomplete")

    def test_a_product_counts_only_if_the_all_reduces_outlasted_it(self):
        self.parts |= product(95)
        self.assertEqual(self.row("A matrix"), ("95%", "incomplete"))
        self.parts["product"]["lines"][0]["covered"] = False
        self.assertEqual(self.row("A matrix"), ("", "not measured"))

    def test_the_product_and_the_quiet_call_are_held_against_nccls_best_setting(self):
        self.parts |= product(95)
        (line,) = self.parts["product"]["lines"]
        self.parts["product"] = part(line, line | {"product": "NCCL", "beside": 60})
        self.assertEqual(self.row("A matrix"), ("95%; 60% beside NCCL", "yes"))
        self.parts["product-nccl-2"] = part(line | {"product": "NCCL, lean", "beside": 97})
        self.assertEqual(self.row("A matrix"), ("95%; 97% beside NCCL, lean", "**no**"))
        for name, time in (("quiet", 300), ("quiet-nccl", 400), ("quiet-nccl-lean", 200)):
            self.parts[name] = part({"graph": True, "time_us": time})
        self.assertEqual(self.row("The first call"), ("300 us in a graph, against 200", "**no**"))

    def test_every_profile_that_a_row_can_name_is_on_the_page(self):
        page = (ROOT / "docs/performance.md").read_text().lower()
        self.parts["rdma-ring:4"] = {"runs": [self.own]}
        for verdict in verdicts.verdicts(self.parts):
            self.assertIn(f"### {verdict.profile.replace('-', ' ')}\n", page)


class Rehearsal(Case):
    @unittest.skipIf(SANITIZED, "it starts some ten labs, and tests Python")
    def test_a_second_nccl_that_fails_loses_no_other_run(self):
        if why := reason_for_no_lab():
            self.skipTest(why)
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "out.json")
            words = "rdma-pair --cpu --most 2048 --second-nccl absent.so --pcie-rate 10G --build"
            more = (BUILD, "--nccl", LIBRARY, "--out", file)
            out = self.braid(words, *more, program=ROOT / "bench/figures").stdout
            runs = json.loads(file.read_text())["rdma-pair"]["runs"]
        self.assertEqual([len(run["all_reduce"]) for run in runs], [2] * 6 + [0] * 2)
        self.assertEqual(["fault" in run for run in runs], [False] * 6 + [True] * 2)
        self.assertEqual(len(runs[0]["steps"]), 7)
        self.assertEqual(list(runs[0]["calls"]), ["all_gather 1024", "all_gather 2048"])
        self.assertEqual(list(runs[0]["gapped"]), ["all_reduce 1024", "all_gather 1024"])
        self.assertRegex(out, r"Second NCCL \| unmixed \| Failed: .*cannot load a library")


if __name__ == "__main__":
    unittest.main()
