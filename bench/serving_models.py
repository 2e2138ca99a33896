"""Models of random weights, made from a seed. Run as a script, it writes one: NAME FOLDER.

They are real checkpoints. vLLM's `--load-format dummy` would give every rank the same shard, and
so hide a wrong sum.
"""

import hashlib
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

CONTEXT = 8192
MAKING_SECONDS = 300


@dataclass(frozen=True)
class Model:
    name: str
    description: str
    layers: int
    hidden: int
    vocabulary: int
    experts: int = 0

    def folder(self, cache: Path) -> Path:
        """A change to this file makes the models anew."""
        digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
        return cache / f"{self.name}-{digest[:8]}"


# The small ones are as wide as real models, so that their messages are as large.
SMALL = Model("small", "a 0.3 G Llama of random weights", 4, 3072, 16384)
LARGE = Model("large", "a 1.7 G Llama of random weights", 16, 3072, 128256)
EXPERTS = Model("experts", "a 0.2 G Qwen3 MoE of random weights", 2, 2048, 16384, experts=16)
MODELS = {model.name: model for model in (SMALL, LARGE, EXPERTS)}


def write_tokenizer(model: Model, folder: Path) -> None:
    import tokenizers
    import transformers

    words = {f"t{token}": token for token in range(model.vocabulary)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="t0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    outer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="t1", eos_token="t2"
    )
    outer.save_pretrained(folder)


def write_weights(model: Model, folder: Path) -> None:
    import torch
    import transformers

    sizes = {
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "vocab_size": model.vocabulary,
        "head_dim": 128,
        "num_attention_heads": model.hidden // 128,
        "max_position_embeddings": CONTEXT,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "tie_word_embeddings": False,
    }
    if model.experts:
        config = transformers.Qwen3MoeConfig(
            num_key_value_heads=4,
            num_experts=model.experts,
            num_experts_per_tok=4,
            moe_intermediate_size=512,
            norm_topk_prob=True,
            **sizes,
        )
    else:
        config = transformers.LlamaConfig(
            num_key_value_heads=12, intermediate_size=model.hidden, **sizes
        )
    torch.manual_seed(1)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        weights = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    weights.save_pretrained(folder)


def make(model: Model, cache: Path) -> None:
    """In another process, so that this one holds no GPU. A folder appears only when it is whole."""
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        draft = Path(scratch, model.name)
        command = [sys.executable, __file__, model.name, str(draft)]
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=MAKING_SECONDS, check=False
        )
        if done.returncode:
            raise OSError(f"cannot make {model.description}:\n{done.stderr[-2000:]}")
        draft.rename(model.folder(cache))


def provide(models: Iterable[Model], cache: Path) -> None:
    cache.mkdir(parents=True, exist_ok=True)
    missing = {model for model in models if not model.folder(cache).exists()}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda model: make(model, cache), missing))


if __name__ == "__main__":
    write_weights(MODELS[sys.argv[1]], Path(sys.argv[2]))
    write_tokenizer(MODELS[sys.argv[1]], Path(sys.argv[2]))
