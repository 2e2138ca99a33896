"""`braid bench` makes the calls of vLLM's steps, checks them, and reads a model's shape."""

import json
import re
import tempfile
import unittest
from pathlib import Path

from command import BUILD, LIBRARY, Case, started

SHIM = BUILD / "tests/e2e/cli/commands/libcli_shim.so"
WITH_SHIM = {"SHIM_BRAID": LIBRARY}
ON_MOCK_GPU = WITH_SHIM | {"BRAID_DEVICE": "", "LD_LIBRARY_PATH": SHIM.parent}
STEPS = ("tensor_parallel", "pipeline_parallel", "expert_parallel")
SHAPE = "--layers 2 --hidden 96 --vocab 1000 --top-k 4"
ONCE = "--iters 1 -w 0"
TYPES = {"2": "i32", "4": "i64", "7": "f32", "9": "bf16"}


class Calls(Case):
    def calls(self, words, rank=0, settings=WITH_SHIM):
        """A rank's calls, but for the all-gathers of bytes that are the command's own barriers."""
        out = self.braid(f"bench {SHAPE} {ONCE} {words} --lib", SHIM, SHIM_TRACE=1, **settings)
        calls = []
        for name, count, type, peer in re.findall(
            rf"shim: rank {rank} calls (\w+) (\d+) (\d+) (-?\d+)", out.stdout
        ):
            if name in ("start", "end"):
                calls.append(name)
            elif type in TYPES:
                has_peer = name in ("send", "recv", "broadcast", "reduce")
                calls.append(f"{name} {count} {TYPES[type]}" + f" @{peer}" * has_peer)
        return calls

    def test_tensor_parallel_sums_twice_a_layer_and_gathers_each_sequences_logits(self):
        decode = ["all_reduce 288 bf16"] * 5 + ["all_gather 1536 bf16"]
        prefill = ["all_reduce 960 bf16"] * 5 + ["all_gather 512 bf16"]
        self.assertEqual(self.calls("tensor_parallel --decode 3 --prefill 10"), decode + prefill)

    def test_a_pipeline_hands_on_two_tensors_and_its_last_stage_tells_the_tokens(self):
        tokens = ["broadcast 5 i64 @2", "broadcast 10 i32 @2"]
        for rank, hops in enumerate(
            (["send 480 bf16 @1"], ["recv 480 bf16 @0", "send 480 bf16 @2"], ["recv 480 bf16 @1"])
        ):
            expected = [hop for hop in hops for _ in range(2)] + tokens
            self.assertEqual(self.calls("pipeline_parallel -n 3 --decode 5", rank), expected)

    def test_experts_gather_even_batches_and_broadcast_uneven_ones(self):
        even = ["all_gather 960 bf16", "all_gather 40 f32", "all_gather 40 i32"]
        even = ["start", *even, "end", "reduce_scatter 960 bf16"]
        uneven = ["start", "broadcast 960 bf16 @0", "broadcast 96 bf16 @1"]
        uneven += ["broadcast 40 f32 @0", "broadcast 4 f32 @1"]
        uneven += ["broadcast 40 i32 @0", "broadcast 4 i32 @1", "end"]
        uneven += ["start", "reduce 960 bf16 @0", "reduce 96 bf16 @1", "end"]
        words = "expert_parallel --layers 3 --expert-layers 2 --prefill 10"
        self.assertEqual(self.calls(words), even * 2 + uneven * 2)

    def test_only_the_layers_of_a_decode_step_are_replayed_from_a_graph(self):
        def sums_and_gathers(words):
            calls = self.calls(f"tensor_parallel --iters 3 {words}", settings=ON_MOCK_GPU)
            return [sum(name in call for call in calls) for name in ("reduce", "gather")]

        # An eager step to connect, then the capture. One replay uploads it, and three are timed.
        self.assertEqual(sums_and_gathers("--decode 1"), [2 * 5, 5])
        self.assertEqual(sums_and_gathers("--decode 1 --eager"), [3 * 5, 3])
        self.assertEqual(sums_and_gathers("--prefill 8"), [3 * 5, 3])


class Results(Case):
    def test_every_step_is_right_on_any_number_of_ranks(self):
        for ranks, more in ((1, ""), (2, "-d half"), (3, "--data gaussian"), (4, "-d float")):
            words = f"bench {','.join(STEPS)} -n {ranks} {SHAPE} --decode 1,7 --prefill 900 {more}"
            report = self.report(f"{words} --iters 2 -w 0 --json")
            self.assertEqual([row["wrong"] for row in report["rows"]], [0] * (9 + (ranks > 1)))

    def test_layers_that_share_buffers(self):
        words = f"bench tensor_parallel {SHAPE} --hidden 4096 --prefill 1500 {ONCE} --json"
        (row,) = self.report(words)["rows"]
        self.assertEqual((row["calls"], row["size"]), (6, 5 * 1500 * 4096 * 2 + 1024 * 2))

    def caught(self, words, **settings):
        words = f"bench {words} {SHAPE} -d float --json --lib"
        report = self.report(words, SHIM, status=1, says="wrong result from", **settings)
        return [row["wrong"] for row in report["rows"]]

    def test_one_wrong_bit_in_any_step(self):
        words = f"{','.join(STEPS)} --decode 2 --prefill 5 {ONCE}"
        for settings in (WITH_SHIM, ON_MOCK_GPU):
            wrong = self.caught(words, SHIM_FAULT="bit", **settings)
            self.assertEqual([count > 0 for count in wrong], [True] * 7)

    def test_a_fault_in_a_single_call_of_a_single_step(self):
        words = "tensor_parallel --decode 1 --iters 4 -w 0"
        self.assertEqual(self.caught(words, SHIM_FAULT="once", **WITH_SHIM), [1])

    def test_the_result_of_the_step_before(self):
        self.caught("tensor_parallel --decode 1 --iters 2 -w 0", SHIM_FAULT="cached", **WITH_SHIM)
        self.caught(f"expert_parallel --decode 1 {ONCE}", MOCK_GRAPHS_RUN_ONCE=1, **ON_MOCK_GPU)

    def test_the_other_library_is_timed_and_checked(self):
        words = f"bench tensor_parallel {SHAPE} -d float --decode 2 {ONCE} --rounds 2"
        (row,) = self.report(f"{words} --json --against", SHIM, **WITH_SHIM)["rows"]
        self.assertAlmostEqual(row["ratio"] * row["time_us"] / row["against"]["time_us"], 1, 3)
        out = self.braid(f"{words} --against", SHIM, status=1, SHIM_FAULT="bit", **WITH_SHIM).stdout
        self.assertRegex(out, r"tensor_parallel +decode +2 +no +6 +12032 +\S+ +0 +\S+ +\S+ +12\n")
        self.assertIn("# Model: float, layers 2, hidden 96, vocab 1000, top-k 4", out)

    def test_steps_and_operations_in_one_run(self):
        words = f"bench all_reduce --sizes 1K {ONCE} --json-lines --then pipeline_parallel"
        out = self.braid(f"{words} --hidden 8 {ONCE} --then reduce --sizes 1K {ONCE}").stdout
        lines = [json.loads(line) for line in out.splitlines()]
        self.assertEqual([line["tokens"] for line in lines[3:8]], [1, 8, 64, 512, 2048])
        self.assertEqual([lines[2]["model"]["type"], lines[9]["type"]], ["bfloat16", "float"])


class Shapes(Case):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.file = Path(folder.name, "config.json")

    def shape(self, config, flags=""):
        self.file.write_text(json.dumps(config))
        words = f"bench pipeline_parallel -n 1 --decode 1 {ONCE} {flags} --json --model"
        model = self.report(words, self.file.parent)["model"]
        return [model[key] for key in model if key != "path"]

    def test_each_family_has_its_own_names(self):
        usual = {"num_hidden_layers": 3, "hidden_size": 64, "vocab_size": 100}
        for config in (
            usual | {"torch_dtype": "float32", "top_k": 50, "num_experts": None},
            usual | {"time_step_limit": [float("-inf"), float("inf"), float("nan"), 10**30]},
            {"n_layer": 3, "n_embd": 64, "vocab_size": 100},
            {"n_layers": 3, "d_model": 64, "vocab_size": 100},
            {"num_layers": 3, "hidden_size": 64, "padded_vocab_size": 100, "vocab_size": 90},
            {"vision_config": {"hidden_size": 8}, "hidden_size": 16, "text_config": usual},
            {"llm_config": {"num_hidden_layers": 3, "hidden_size": 64}, "vocab_size": 100},
            {"thinker_config": {"audio_config": {"d_model": 8}, "text_config": usual}},
        ):
            with self.subTest(config):
                self.assertEqual(self.shape(config), ["bfloat16", 3, 64, 100, None, None, None])

    def test_experts_and_the_layers_that_have_them(self):
        dense = {"num_hidden_layers": 6, "hidden_size": 64, "dtype": "float16"}
        usual = {"num_experts": 16, "num_experts_per_tok": 2}
        for config, layers in (
            ({"num_local_experts": 16, "experts_per_token": 2}, 6),
            ({"ffn_config": {"moe_num_experts": 16, "moe_top_k": 2}}, 6),
            ({"num_experts": 16, "moe_topk": [2] * 6}, 6),
            ({"n_routed_experts": 16, "num_experts_per_tok": 2, "first_k_dense_replace": 1}, 5),
            (usual | {"decoder_sparse_step": 2, "mlp_only_layers": [1]}, 2),
            (usual | {"interleave_moe_layer_step": 4}, 1),
            (usual | {"moe_layer_freq": [0, 1, 1, 0, 1, 1]}, 4),
            (usual | {"moe_layer_freq": 4}, 2),
            (usual | {"moe_layers": [3, 5]}, 2),
            (usual | {"expert_layer_period": 4, "expert_layer_offset": 2}, 1),
            (usual | {"mlp_layer_types": ["dense"] * 2 + ["sparse"] * 4}, 4),
            (usual | {"hybrid_override_pattern": "MEM*EE"}, 3),
            (usual | {"moe_layer_start_index": 2}, 4),
            (usual | {"layers_block_type": ["mamba"] * 6}, 6),
            (usual | {"layers_block_type": ["mamba", "moe"] * 3, "num_hidden_layers": None}, 3),
        ):
            with self.subTest(config):
                self.assertEqual(self.shape(dense | config), ["half", 6, 64, None, 16, 2, layers])

    def test_flags_override_the_file(self):
        config = {"n_layer": 60, "n_embd": 64, "moe_k": 2, "first_k_dense_replace": 3}
        shape = self.shape(config | {"dtype": "float16"}, "--layers 5 --vocab 7 -d float")
        self.assertEqual(shape, ["float", 5, 64, 7, None, 2, 2])

    def test_a_file_that_will_not_do_is_named(self):
        for text, says in (
            ("{", "is not JSON: line 1"),
            ("[]", "does not hold a JSON object"),
            ('{"text_config": {"hidden_size": 8}}', "needs --layers, --vocab, which"),
            ('{"hidden_size": "8"}', "hidden_size should be a whole number"),
            ('{"n_embd": 8.5}', "n_embd should be a whole number"),
            ('{"n_layer": -1}', "n_layer should be a whole number"),
            ('{"n_layer": 1025}', "of at most 1024"),
            ('{"n_layer": 1, "n_embd": 8, "vocab_size": 8}', "needs a mixture of experts"),
            ('{"n_layer": 1, "moe_k": 1, "num_dense_layers": 1}', "none of the 1 layers"),
        ):
            self.file.write_text(text)
            words = "bench tensor_parallel,expert_parallel --model"
            self.braid(words, self.file, status=2, says=says)

    def test_bad_flags_are_named(self):
        for words, says in (
            ("tensor_parallel", "needs --layers, --hidden, --vocab; or give --model"),
            ("tensor_parallel --model Qwen/Qwen3-8B", "cannot read Qwen/Qwen3-8B"),
            ("tensor_parallel --model /dev/zero", "File too large"),
            ("all_reduce --layers 2", "go with tensor_parallel"),
            (f"all_reduce,tensor_parallel {SHAPE}", "put --then between"),
            (f"tensor_parallel,tensor_parallel {SHAPE}", "listed twice"),
            (f"tensor_parallel {SHAPE} -e 1M", "take no --maxbytes"),
            (f"tensor_parallel {SHAPE} -d int8", "half, bfloat16 or float"),
            (f"tensor_parallel {SHAPE} --decode 1,0", "--decode is '0'"),
            (f"tensor_parallel {SHAPE} --prefill {'1,' * 16}1", "at most 16"),
            (f"expert_parallel {SHAPE} --experts 3", "--top-k is 4, which is above the 3"),
            (f"expert_parallel {SHAPE} --expert-layers 3", "above the 2 of --layers"),
            (f"expert_parallel {SHAPE} --hidden {2**20} --prefill {2**20}", "lower --decode"),
        ):
            self.braid(f"bench {words}", status=2, says=says)

    def test_ranks_with_different_shapes_are_refused(self):
        def rank(number):
            words = f"bench pipeline_parallel --hidden {8 + number} --id-file"
            return started(words, self.file, RANK=number, WORLD_SIZE=2)

        with rank(0) as first, rank(1) as second:
            self.ended(second, 2, "other flags")
            first.terminate()


if __name__ == "__main__":
    unittest.main()
