"""What `braid serve` chooses and refuses, before it fetches any weights."""

import json
import socket

from owner import GIB, Case, entry_of, user

# The shapes and sizes of real models.
QWEN3_235B = {
    "num_hidden_layers": 94,
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "quantization_config": {"weight_block_size": [128, 128]},
}
GLM_AIR_FP8 = QWEN3_235B | {"num_attention_heads": 96, "moe_intermediate_size": 1408}
LLAMA_70B = {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
LATENT = LLAMA_70B | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
HYBRID = {"text_config": LLAMA_70B | {"layer_types": ["full_attention", "linear_attention"] * 40}}


class Plans(Case):
    def model(self, config, gib, nodes=6):
        """Those nodes have the blob, as a file with a hole, so that their disk need not hold it."""
        files = {"config.json": json.dumps(config).encode(), "model.safetensors": gib * GIB}
        self.hub.models["test/Large"] = files
        name = entry_of("model.safetensors", gib * GIB)["lfs"]["oid"]
        for number in range(nodes):
            blob = self.cache(f"node{number}") / "models--test--Large/blobs" / name
            blob.parent.mkdir(parents=True, exist_ok=True)
            with blob.open("wb") as file:
                file.truncate(gib * GIB)
        return "test/Large"

    def tearDown(self):
        self.assertLessEqual({path for path, _ in self.hub.fetched}, {"config.json"})
        self.assertEqual(list(self.cache("node0").glob("*/snapshots")), [])

    def split(self, *words, **more):
        plan = self.plan(*words, **more)
        return plan["tensor"], plan["pipeline"], "".join(n["name"][-1] for n in plan["nodes"])

    def test_a_model_that_cannot_fit_is_refused_with_the_sums(self):
        said = self.serve(self.model(QWEN3_235B, 222), status=1).stderr
        for line in (
            "102.0 GiB  for the engine, 85% of 120.0 GiB",
            "-  111.0 GiB  of the 222.0 GiB of weights",
            "-    4.0 GiB  for activations",
            "-    0.4 GiB  for a KV cache of 4096 tokens at 94 KiB each",
            "=   13.4 GiB  too much",
            "It would fit on 3 nodes",
        ):
            self.assertIn(line, said)
        self.serve("test/Large", "--force", "--dry-run", nodes="0", says="warning: test/Large does")

    def test_the_largest_tensor_size_that_the_model_allows_in_an_order_that_suits_it(self):
        self.assertEqual(self.split(self.model(QWEN3_235B, 222), nodes="2013"), (4, 1, "0123"))
        self.assertEqual(self.split("test/Large", nodes="012"), (1, 3, "012"))
        self.assertEqual(self.split("test/Large", "--", "-tp", "2", nodes="0123"), (2, 2, "0132"))
        # 11 blocks of 128 columns cannot be shared out.
        self.assertEqual(self.split(self.model(GLM_AIR_FP8, 105), nodes="0213"), (1, 4, "0123"))

    def test_a_tensor_group_never_spans_the_lan(self):
        plan = self.plan(self.model(LLAMA_70B, 132), nodes="0415")
        self.assertEqual(
            [node["name"] for node in plan["nodes"]], ["node0", "node1", "node4", "node5"]
        )
        self.assertEqual(plan["reason"], "cables do not join the nodes in groups of 4")

    def test_a_tokens_bytes_follow_the_kind_of_attention(self):
        for config, words, wanted in (
            (LLAMA_70B, [], 80 * 8 * 256 * 2),
            (LLAMA_70B, ["--kv_cache_dtype=fp8"], 80 * 8 * 256),
            (LATENT, [], 80 * 576 * 2),
            (HYBRID, [], 40 * 8 * 256 * 2),
        ):
            plan = self.plan(self.model(config, 40), "--", *words, nodes="0")
            self.assertEqual(plan["memory"]["token"], wanted)

    def test_the_context_is_shortened_unless_the_user_has_set_it(self):
        model = self.model(LLAMA_70B, 80)
        self.assertIn("--max-model-len=auto", self.plan(model, nodes="0")["head"])
        self.serve(model, "--", "--max-model-len", "128K", nodes="0", status=1, says="131072 tok")

    def test_memory_in_use_lowers_the_share_and_then_refuses(self):
        model = self.model(LLAMA_70B, 132)
        self.set_memory("node1", available=100)
        self.assertIn("--gpu-memory-utilization=0.75", self.plan(model)["workers"])
        self.set_memory("node1", available=60)
        self.serve(model, status=1, says="does not fit now, since node1 has only 60 GiB available")

    def test_a_gpu_with_memory_of_its_own_is_what_counts(self):
        self.script("bin/nvidia-smi", "echo 81920, 81000")
        self.assertEqual(self.plan("test/Tiny", nodes="0")["memory"]["total"], 80 * GIB)

    def test_each_engine_gets_its_own_flags_and_then_the_users(self):
        plan = self.plan("test/Tiny", "--engine", "SGLang", "--lan", "--", "--tp=2", "{port}")
        self.assertIn("python3 -m sglang.launch_server --model-path ", " ".join(plan["workers"]))
        flags = """--served-model-name=test/Tiny --pp-size=1 --mem-fraction-static=0.85
            --nnodes={nodes} --node-rank={node} --dist-init-addr={master}:{port} --tp=2 {{port}}"""
        self.assertEqual(plan["workers"][-8:], flags.split())
        self.assertEqual(plan["head"][-4:-1], ["--host=0.0.0.0", "--port=8000", "--config"])
        self.assertFalse((self.folder / "node0/.config/braid/api.key").exists())

    def test_what_a_node_lacks_is_named(self):
        self.script("bin/docker", "echo 'permission denied while trying to connect' >&2; exit 1")
        self.braid("serve", "test/Tiny", *self.on("0"), status=1, says="usermod -aG docker")
        (self.folder / "bin/vllm").unlink()
        self.serve("test/Tiny", nodes="0", PATH=f"{user.BUILD}:/usr/bin", status=1, says="PATH;")
        with socket.create_server(("127.0.0.1", 8000)):
            self.serve("test/Tiny", "--engine=sglang", nodes="0", status=1, says="8000 is in use")

    def test_a_disk_that_is_too_small_is_named(self):
        self.script("bin/nvidia-smi", f"echo {1 << 23}, {1 << 23}")
        self.serve(self.model(LLAMA_70B, 4000, nodes=0), nodes="0", status=1, says="that disk has")

    def test_from_another_machine_the_first_node_does_the_work(self):
        self.hub.close()
        self.write_model(self.folder / "node4/tiny")
        done = self.serve(self.folder / "node4/tiny", "--dry-run", nodes="45", says="node4 does")
        self.assertIn("a pair: node4, node5", done.stdout)
        self.serve("test/Tiny", nodes="45", HF_HUB_OFFLINE=1, status=1, says="OFFLINE is set")

    def test_wrong_usage(self):
        for line, says in (
            ("a/b c/d", "name one model"),
            ("a/b --engine trt", "choose from vllm, sglang"),
            ("a/b -- --host 0.0.0.0", "--lan opens it, with a key"),
            ("a/b -- --api_key=secret", "leave --api-key out"),
            ("a/b -- --port 9000", "give --port before"),
            ("a/b -e HF_TOKEN=secret", "export HF_TOKEN, and give -e HF_TOKEN"),
            ("a/b --image x", "--no-container takes no"),
            ("a/b/c", "neither a folder"),
            ("../a", "neither a folder"),
            ("rsh", "is a file"),
            ("test/Tiny -- -tp 2", "does not suit 1 node"),
            ("test/Tiny -- --gpu-memory-utilization 85", "at most 1"),
        ):
            done = self.serve(*line.split(), nodes="0", status=2, says=says)
            self.assertNotIn("secret", done.stderr)


if __name__ == "__main__":
    user.main_in_lab("0.0-1.1,1.0-2.1,2.0-3.1,3.0-0.1,4.0-5.0")
