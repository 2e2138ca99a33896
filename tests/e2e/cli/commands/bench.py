"""`braid bench` passes a right library, fails a wrong one, and leaves no rank behind."""

import json
import re
import shutil
import signal
import struct
import tempfile
import unittest
from pathlib import Path
from statistics import geometric_mean

from command import BRAID, BUILD, LIBRARY, OPERATIONS, SANITIZED, Case, started, wait_until

SHIM = BUILD / "tests/e2e/cli/commands/libcli_shim.so"
WITH_SHIM = {"SHIM_BRAID": LIBRARY}
ON_MOCK_GPU = WITH_SHIM | {"BRAID_DEVICE": "", "LD_LIBRARY_PATH": SHIM.parent}
QUICK = "--iters 3 -w 1"
ONE_SIZE = "-b 4K -e 4K"


def figures(report):
    places = (row[place] for row in report["rows"] for place in ("out_of_place", "in_place"))
    return [figure for figure in places if figure]


class RightResults(Case):
    def test_every_operation_type_operator_and_root(self):
        # The other roots run the same code, so a sanitizer need see only one.
        root, root_count = (1, 1) if SANITIZED else ("all", 3)
        for operation in OPERATIONS:
            with self.subTest(operation):
                words = f"bench {operation} -n 3 -d all -o all -r {root} -b 24 -e 48K -f 2048"
                report = self.report(f"{words} --iters 1 -w 0 --json")
                operators = 6 if "reduce" in operation else 1
                rooted = operation in ("broadcast", "reduce", "gather", "scatter")
                roots = root_count if rooted else 1
                self.assertEqual(len(report["rows"]), 12 * operators * roots * 2)
                self.assertEqual({figure["wrong"] for figure in figures(report)}, {0})

    def test_the_reference_holds_for_more_ranks_than_a_narrow_type_can_count(self):
        for ranks in (1, 4, 9):
            self.braid(f"bench all_reduce -n {ranks} -d f8e5m2 -o all -b 64K -e 64K {QUICK}")

    def test_groups_empty_calls_and_reused_cells(self):
        for operation in OPERATIONS:
            self.braid(f"bench {operation} -b 0 -e 9 -m 3 -d half {QUICK}")
        self.braid("bench all_reduce -b 9M -e 9M --iters 5 -w 0")

    def test_a_library_without_alltoall_gather_and_scatter_gets_groups(self):
        for operation in ("alltoall", "gather", "scatter"):
            self.braid(f"bench {operation} -n 3 -r 1 {ONE_SIZE} {QUICK} --lib", SHIM, **WITH_SHIM)


class Reports(Case):
    def test_the_table_has_the_usual_columns(self):
        out = self.braid(f"bench reduce_scatter -n 3 -b 1000 -e 3K -i 1K -d half {QUICK}").stdout
        rows = [line.split() for line in out.splitlines() if not line.startswith("#")]
        sizes = [(960, 160), (2016, 336), (3024, 504)]
        self.assertEqual(
            [row[:5] for row in rows], [[str(b), str(n), "half", "sum", "-1"] for b, n in sizes]
        )
        self.assertEqual({(len(row), row[8], row[12]) for row in rows}, {(13, "0", "0")})
        self.assertIn("# Wrong values: 0 OK", out)

    def test_bandwidths_follow_from_the_time(self):
        for operation, factor in (("all_reduce", 1.5), ("alltoall", 0.75), ("broadcast", 1)):
            for figure in figures(self.report(f"bench {operation} -n 4 {ONE_SIZE} {QUICK} --json")):
                self.assertAlmostEqual(figure["algbw"] * figure["time_us"], 4.096, places=3)
                self.assertAlmostEqual(figure["busbw"] / figure["algbw"], factor, places=3)

    def test_against_gives_ratios_and_logs_stay_out_of_the_json(self):
        words = f"bench all_reduce {ONE_SIZE} {QUICK} --json --against"
        report = self.report(words, SHIM, says="shim: host unset", **WITH_SHIM)
        self.assertEqual(report["against"]["name"], "NCCL 2.27.5")
        self.assertRegex(report["library"]["name"], "^Braid ")
        for figure in figures(report):
            expected = figure["against"]["time_us"] / figure["time_us"]
            self.assertAlmostEqual(figure["ratio"] / expected, 1, places=3)

    def test_each_section_ends_with_the_geometric_mean_of_its_own_ratios(self):
        step = f"all_reduce --sizes 1K,256K {QUICK} --rounds 1"
        report = self.report(f"bench {step} --json --against", LIBRARY)
        expected = geometric_mean(figure["ratio"] for figure in figures(report))
        self.assertAlmostEqual(report["mean_ratio"] / expected, 1, places=3)
        step = f"all_reduce {ONE_SIZE} {QUICK} --rounds 1 --out-of-place"
        out = self.braid(f"bench {step} --against braid --then {step}").stdout.splitlines()
        ratios = [line.split()[14] for line in out if not line.startswith("#")]
        self.assertEqual(len(ratios), 2)
        self.assertEqual([line.split()[-1] for line in out if "Geometric mean" in line], ratios)

    def test_unchecked_results_are_not_called_right(self):
        report = self.report(f"bench all_reduce {ONE_SIZE} -c 0 --json")
        self.assertEqual({report["wrong"]} | {f["wrong"] for f in figures(report)}, {None})

    def test_a_report_that_cannot_be_written_is_a_fault(self):
        for form in ("", "--json"):
            line = f'"$0" bench all_reduce {ONE_SIZE} {form} >/dev/full'
            self.braid("-c", line, BRAID, program="sh", status=1, says="cannot write the report")


class Agendas(Case):
    def test_sections_with_lists_of_operations_and_sizes(self):
        first = f"gather,all_reduce --sizes 4K,1K --out-of-place {QUICK}"
        out = self.braid(f"bench {first} --json-lines --then all --sizes 64K {QUICK}").stdout
        lines = [json.loads(line) for line in out.splitlines()]
        self.assertEqual(lines[0]["operation"], "gather,all_reduce")
        self.assertEqual(
            [(row["operation"], row["size"], row["in_place"]) for row in lines[1:5]],
            [(name, size, None) for name in ("gather", "all_reduce") for size in (4096, 1024)],
        )
        self.assertEqual(sorted(row["operation"] for row in lines[6:]), sorted(OPERATIONS))
        self.assertEqual({figure["wrong"] for figure in figures({"rows": lines[6:]})}, {0})
        self.assertTrue(lines[6]["in_place"])

    def test_large_sizes_get_fewer_iterations(self):
        report = self.report("bench broadcast --sizes 1K,16K,1M --batch-bytes 64K --json")
        self.assertEqual([row["iterations"] for row in report["rows"]], [20, 4, 2])

    def test_a_pause_gives_the_cpu_share_and_its_calls_are_checked(self):
        words = f"bench all_reduce {ONE_SIZE} --iters 2 -w 0 --pause 2 --json"
        for figure in figures(self.report(words)):
            self.assertGreaterEqual(figure["quiet_cpu"], 0)
            self.assertLessEqual(figure["host_us"], figure["time_us"])
        self.braid(f"{words} --lib", SHIM, status=1, says="wrong", SHIM_FAULT="once", **WITH_SHIM)
        self.braid(f"{words} -G 1 --lib", SHIM, **ON_MOCK_GPU)

    def test_gaps_are_spent_and_the_calls_between_them_are_checked(self):
        words = f"bench all_reduce {ONE_SIZE} --iters 2 -w 0 --out-of-place --json --gap"
        (row,) = self.report(f"{words} 5000")["rows"]
        self.assertGreaterEqual(row["out_of_place"]["host_us"], 5000)
        graph = f"{words} 50 -G 1 --lib"
        self.assertEqual(json.loads(self.braid(graph, SHIM, **ON_MOCK_GPU).stdout)["gap_us"], 50)
        self.braid(graph, SHIM, status=1, says="wrong", SHIM_FAULT="bit", **ON_MOCK_GPU)
        self.braid(f"{words} 50 --pause 2", status=2, says="not both")

    def test_each_other_library_has_its_own_settings_and_the_best_sets_the_ratio(self):
        words = f"bench all_reduce {ONE_SIZE} {QUICK} --rounds 1 --separate-hosts --json --against"
        others = (LIBRARY, "--against", LIBRARY, "--with", "NCCL_DEBUG=VERSION")
        done = self.braid(words, *others)
        self.assertEqual(done.stderr.count("stands in for NCCL"), 2)
        report = json.loads(done.stdout)
        self.assertEqual([o["settings"] for o in report["others"]], [[], ["NCCL_DEBUG=VERSION"]])
        for figure in figures(report):
            best = min(other["time_us"] for other in figure["others"])
            self.assertEqual(figure["against"]["time_us"], best)


class WrongResults(Case):
    def caught(self, fault, words, says="wrong result from"):
        with self.subTest(fault=fault, words=words):
            settings = WITH_SHIM | {"SHIM_FAULT": fault}
            words = f"bench {words} --json --lib"
            report = self.report(words, SHIM, status=1, says=says, **settings)
            self.assertGreater(report["wrong"], 0)
            return [figure["wrong"] for figure in figures(report)]

    def test_one_wrong_bit_in_any_operation(self):
        for operation in OPERATIONS:
            self.assertTrue(all(self.caught("bit", f"{operation} -r 1 {ONE_SIZE} {QUICK}")))

    def test_one_wrong_bit_with_any_operator(self):
        self.assertTrue(all(self.caught("bit", f"all_reduce -o all {ONE_SIZE} {QUICK}")))

    def test_a_fault_in_a_single_timed_call(self):
        wrong = self.caught("once", f"all_reduce {ONE_SIZE} -w 0", says="element 1023 is")
        self.assertEqual(wrong, [1, 0])

    def test_a_fault_only_in_place(self):
        out_of_place, in_place = self.caught("in_place", f"all_reduce {ONE_SIZE}")
        self.assertEqual((out_of_place, in_place > 0), (0, True))

    def test_the_previous_result_when_calls_are_back_to_back(self):
        for operation in OPERATIONS:
            self.caught("stale", f"{operation} -r 1 -b 8 -e 8 --iters 1 -w 0")

    def test_an_earlier_result_for_the_same_buffers(self):
        self.caught("cached", f"all_reduce {ONE_SIZE} --iters 1 -w 0")

    def test_a_chunk_in_the_wrong_place(self):
        self.caught("misplaced", f"all_reduce -b 64K -e 64K {QUICK}")

    def test_a_write_past_the_end(self):
        self.caught("overrun", f"all_reduce {ONE_SIZE} {QUICK}", says="past the end")

    def test_a_library_that_garbles_the_figures(self):
        words = f"bench all_reduce {ONE_SIZE} --lib"
        self.braid(words, SHIM, status=1, says="figures", SHIM_FAULT="figures", **WITH_SHIM)

    def test_the_other_library_is_checked_too(self):
        words = f"bench all_reduce {ONE_SIZE} {QUICK} --against"
        out = self.braid(words, SHIM, status=1, SHIM_FAULT="bit", **WITH_SHIM).stdout
        self.assertIn("# Wrong values: 0 OK", out)
        self.assertRegex(out, r"from the other library: \d+ FAILED")


class Data(Case):
    def file_of(self, content):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        Path(folder.name, "raw").write_bytes(content)
        return Path(folder.name, "raw")

    def test_sums_that_round_overflow_or_are_not_numbers_pass(self):
        steps = [
            f"all_reduce,alltoall --sizes 256K --iters 1 -w 0 -d {type} --data {data}"
            for type in ("half", "bfloat16", "double")
            for data in ("gaussian", "random")
        ]
        for ranks in (2, 3):
            out = self.braid(f"bench -n {ranks} {' --then '.join(steps)}").stdout
            self.assertEqual(re.findall("# Data: (.*)", out), ["gaussian", "random"] * 3)

    def test_wrong_sums_are_still_caught(self):
        for ranks, fault in ((2, "bit"), (3, "misplaced")):
            words = f"bench all_reduce -n {ranks} --sizes 64K {QUICK} --data gaussian --lib"
            self.braid(words, SHIM, status=1, says="wrong result", SHIM_FAULT=fault, **WITH_SHIM)

    def test_a_lossy_sum_passes_only_within_the_error_given(self):
        words = f"bench all_reduce --sizes 64K {QUICK} -d bfloat16 --data gaussian --lib"
        wrong = {"status": 1, "says": "wrong result"}
        self.braid(words, SHIM, SHIM_FAULT="fine", **wrong, **WITH_SHIM)
        self.braid(words, SHIM, "--error=2", SHIM_FAULT="fine", **WITH_SHIM)
        self.braid(words, SHIM, "--error=2", SHIM_FAULT="coarse", **wrong, **WITH_SHIM)
        self.braid("bench all_reduce -d bfloat16 --error 2", status=2, says="needs a --data")

    def test_8_bit_sums_are_named_as_the_cause_and_pass_as_advised(self):
        words = f"bench all_reduce --sizes 1M --out-of-place -d bfloat16 {QUICK} --separate-hosts"
        advice = "--data gaussian --error 5"
        self.braid(words, "--data=gaussian", status=1, says=advice, BRAID_PACK="8bit")
        self.braid(f"{words} {advice}", BRAID_PACK="8bit")

    def test_wire_bytes_show_what_packing_saves(self):
        ones = self.file_of(struct.pack("<H", 0x3F80) * 20000)
        words = f"bench all_gather --sizes 2M --out-of-place -d bfloat16 {QUICK} --rounds 1 --json"
        words += " --separate-hosts --with BRAID_PACK=lossless --against braid --data"
        for data, share in ((ones, 11 / 16), ("gaussian", 0.705), ("random", 1)):
            report = self.report(words, data)
            (packed,) = figures(report)
            self.assertEqual(report["data"], str(data))
            self.assertAlmostEqual(packed["payload_bytes"], 1 << 20, delta=256)
            self.assertAlmostEqual(packed["against"]["wire_bytes"], 1 << 20, delta=256)
            self.assertAlmostEqual(packed["wire_bytes"] / (1 << 20), share, delta=0.006)

    def test_a_library_that_does_not_tell_its_traffic_has_none_shown(self):
        words = f"bench broadcast {ONE_SIZE} {QUICK} --data pattern --against"
        out = self.braid(words, SHIM, **WITH_SHIM).stdout
        self.assertRegex(out, r"(?m)^ +4096 .* 0 +0 +N/A$")

    def test_unusable_data_is_named(self):
        for words, data, says in (
            ("-d int32", "gaussian", "half, bfloat16, float or double"),
            ("-o max", "random", "is sum"),
            ("", "gausian", "cannot read gausian"),
            ("", BUILD, "regular file"),
            ("", self.file_of(bytes(400)), "8186 or more whole elements of float"),
            ("", self.file_of(bytes(40001)), "has 40001 bytes"),
        ):
            self.braid(f"bench all_reduce {words} --data", data, status=2, says=says)


class Endings(Case):
    def test_a_failed_rank_ends_the_rest(self):
        for fault, flags, says in (
            ("error", "", "rank 2: ncclAllReduce failed in"),
            ("crash", "", "rank 2 was killed by SIGKILL"),
            ("hang", "-T 1", "no progress for 1 s"),
        ):
            words = f"bench all_reduce -n 3 {ONE_SIZE} {flags} --lib"
            self.braid(words, SHIM, status=1, says=says, SHIM_FAULT=fault, **WITH_SHIM)

    def test_a_stall_says_whose_turn_it_was(self):
        words = f"bench all_reduce -n 3 {ONE_SIZE} -T 3 --against"
        self.braid(words, SHIM, status=1, says="--against number 1", SHIM_FAULT="hang", **WITH_SHIM)

    def test_a_signal_ends_every_rank(self):
        for number in (signal.SIGTERM, signal.SIGKILL):
            with started("bench all_reduce --lib", SHIM, SHIM_FAULT="hang", **WITH_SHIM) as process:
                self.assertTrue(any("# Rank 1" in line for line in process.stdout))
                process.send_signal(number)
                self.ended(process, -number)


class Libraries(Case):
    @unittest.skipIf(SANITIZED, "a sanitizer must be loaded first, and forbids RTLD_DEEPBIND")
    def test_a_preloaded_braid_does_not_catch_the_other_librarys_own_calls(self):
        words = f"bench all_reduce {ONE_SIZE} {QUICK} --against"
        self.braid(words, SHIM, LD_PRELOAD=LIBRARY, **WITH_SHIM)

    def test_separate_hosts(self):
        words = f"bench all_reduce -n 3 {ONE_SIZE} {QUICK} --separate-hosts --against"
        out = self.braid(words, SHIM, **WITH_SHIM).stdout
        self.assertEqual(len(set(re.findall(r"shim: host (\S+)", out))), 3)

    def test_an_installed_command_finds_its_library(self):
        with tempfile.TemporaryDirectory() as folder:
            for name in ("bin", "lib"):
                Path(folder, name).mkdir()
            program = shutil.copy(BRAID, Path(folder, "bin"))
            words = f"bench all_reduce {ONE_SIZE} --json"
            self.braid(words, program=program, status=1, says="there is no libnccl.so.2")
            copy = shutil.copy(LIBRARY, Path(folder, "lib"))
            self.assertTrue(
                Path(self.report(words, program=program)["library"]["path"]).samefile(copy)
            )


class MockGpu(Case):
    def bench(self, words, **settings):
        return self.braid(f"bench {words} --lib", SHIM, **ON_MOCK_GPU, **settings)

    def test_every_operation_with_and_without_graphs(self):
        for operation in OPERATIONS:
            for graphs in ("", "-G 2 -m 2"):
                out = self.bench(
                    f"{operation} -b 0 -e 64K -f 256 -o mulsum {QUICK} {graphs}"
                ).stdout
                self.assertIn("Mock GPU", out)

    def test_wrong_and_stale_results(self):
        self.bench(f"all_reduce {ONE_SIZE} -G 2", SHIM_FAULT="bit", status=1, says="wrong result")
        self.bench(f"all_reduce {ONE_SIZE} -G 1", MOCK_GRAPHS_RUN_ONCE=1, status=1, says="wrong")

    def test_sharing_without_mps_is_said(self):
        self.assertIn("without MPS", self.bench(f"all_reduce {ONE_SIZE}").stdout)
        self.assertNotIn("MPS", self.bench(f"all_reduce {ONE_SIZE}", MOCK_MPS=1).stdout)
        self.assertNotIn("MPS", self.bench(f"all_reduce {ONE_SIZE} -n 1").stdout)

    def test_nccl_on_a_shared_gpu_gets_separate_hosts(self):
        out = self.bench(f"all_reduce {ONE_SIZE}").stdout
        self.assertEqual(len(set(re.findall(r"shim: host (\S+)", out))), 2)
        self.assertIn("--separate-hosts is in force", out)

    def test_nccl_on_a_shared_gpu_sizes_its_stacks_at_init_unless_told_not_to(self):
        words = f"all_reduce {ONE_SIZE}"
        self.assertEqual(self.bench(words).stdout.count("stack 1"), 2)
        self.assertEqual(self.bench(words, NCCL_SET_STACK_SIZE=0).stdout.count("stack 0"), 2)
        self.assertIn("stack unset", self.bench(f"{words} -n 1").stdout)

    def test_an_error_on_a_held_stream_aborts(self):
        done = self.bench(
            "all_reduce", MOCK_STUCK=1, SHIM_FAULT="async", status=1, says="failed in"
        )
        self.assertIn("shim: abort", done.stdout)


class OtherLaunchers(Case):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.file = Path(folder.name, "id")

    def rank(self, rank, flags=""):
        words = f"bench all_gather {ONE_SIZE} {flags} --json --id-file"
        return started(words, self.file, RANK=rank, WORLD_SIZE=2)

    def test_ranks_meet_through_a_private_file_and_remove_it(self):
        with self.rank(0) as first:
            wait_until(self.file.exists)
            self.assertEqual(self.file.stat().st_mode & 0o077, 0)
            with self.rank(1) as second:
                self.assertEqual(self.ended(second).stdout, "")
            self.assertEqual(json.loads(self.ended(first).stdout)["ranks"], 2)
        self.assertEqual(list(self.file.parent.iterdir()), [])

    def test_different_flags_are_refused_and_an_interruption_removes_the_file(self):
        with self.rank(0) as first:
            with self.rank(1, "--iters 7") as second:
                self.ended(second, 2, "other flags")
            first.terminate()
            self.ended(first, -signal.SIGTERM)
        self.assertFalse(self.file.exists())

    def test_a_file_that_is_there_is_left_alone(self):
        self.file.write_text("precious")
        with self.rank(0) as first, self.rank(1) as second:
            self.ended(first, 1, "exists already")
            self.ended(second, 1, "not written by braid bench")
        self.assertEqual(self.file.read_text(), "precious")


class Usage(Case):
    def test_help_and_version(self):
        self.assertRegex(self.braid("--version").stdout, r"^braid \d+\.\d+\.\d+\n")
        self.assertIn("bench", self.braid("--help").stdout)
        self.assertIn("--against", self.braid("bench --help").stdout)
        self.braid("", status=2, says="Usage")
        self.braid("brunch", status=2, says="'brunch'")

    def test_sizes(self):
        for text, size in (("12", 12), ("12B", 12), ("3k", 3072), ("2KB", 2048), ("1MiB", 1 << 20)):
            report = self.report(f"bench broadcast -n 1 -b {text} -e {text} --json")
            self.assertEqual([row["size"] for row in report["rows"]], [size])
        for text in ("", "K", "-1", "1.5M", "8X", "8iB", " 8", "2T", f"{2**64}", f"{2**34}G"):
            self.braid("bench broadcast -b", text, status=2, says=f"-b is '{text}'")

    def test_bad_input_is_named(self):
        for words, says in (
            ("", "name an operation"),
            ("allreduce", "choose from all_reduce"),
            ("reduce gather", "one operation"),
            ("reduce,reduce", "listed twice"),
            ("reduce --sizes 1K,,2K", "--sizes is ''"),
            ("reduce --sizes 1K -e 2K", "not both"),
            ("reduce --with A", "NAME=VALUE"),
            ("reduce" + " --against a" * 4, "at most 3 times"),
            ("reduce --then gather -n 3", "before --then"),
            ("reduce -n 3 --then gather --hosts localhost --rsh false", "cannot go with -n"),
            ("reduce --json --then gather", "give --json-lines"),
            ("reduce --then gather -e 1T", "of this host's memory"),
            ("reduce -d int4", "no type is called 'int4'"),
            ("reduce -o xor", "no operator is called 'xor'"),
            ("reduce -r 2", "the ranks are 0 to 1"),
            ("reduce -n 0", "-n is '0'"),
            ("reduce -f 1", "-f is '1'"),
            ("reduce -f 2 -i 1K", "not both"),
            ("reduce -b 2M -e 1M", "above the last"),
            ("reduce -G 1", "no GPU"),
            ("reduce --id-file id", "needs RANK"),
            ("reduce --against ./absent.so", "absent.so"),
            ("reduce --lib libm.so.6", "has no ncclGetVersion"),
            ("reduce -e 1T", "of this host's memory"),
            ("reduce -e 1T -m 1024 -n 8", "of this host's memory"),
        ):
            done = self.braid(f"bench {words}", status=2, says=says)
            self.assertEqual(done.stderr.count(says), 1)
        self.braid("bench reduce", RANK=0, WORLD_SIZE=2, status=2, says="give --id-file")
        self.braid("bench reduce --id-file id", RANK=2, WORLD_SIZE=2, status=2, says="RANK is '2'")


if __name__ == "__main__":
    unittest.main()
