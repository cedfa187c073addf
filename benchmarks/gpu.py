"""The speed benchmark on one GPU in bfloat16, and what bfloat16 does to a perplexity.

    python benchmarks/gpu.py --data DIR

It downloads nothing and needs only torch, transformers, numpy, pyarrow and lm_eval. The timed
model has the shape of Llama 3.2 1B and random weights. A smaller one is trained on the spot to
compare precisions. Exits 1 if losses disagree, or the perplexities are over 0.1% apart.
"""

import math
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from speed import chosen_workloads, compare, options
from speed_contenders import Setup
from speed_workloads import articles
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from pplflow.scoring import Scorer

ONE_BILLION = LlamaConfig(
    vocab_size=128_256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
)
SMALL = LlamaConfig(
    vocab_size=16_384,
    hidden_size=256,
    intermediate_size=1024,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=256,
    tie_word_embeddings=True,
)
HELD_OUT_ARTICLES = 10
TRAINING_STEPS = 300


def train_tokenizer(texts: list[str]) -> PreTrainedTokenizerFast:
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, SMALL.vocab_size, special_tokens=["<s>"], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(bpe.to_str())
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<s>")


def train_model(ids: list[int]) -> LlamaForCausalLM:
    model = LlamaForCausalLM(SMALL).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    passages = torch.tensor(ids).cuda().unfold(0, SMALL.max_position_embeddings, 1)
    for _ in range(TRAINING_STEPS):
        batch = passages[torch.randint(len(passages), (16,))]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def precision_holds(folder: Path, texts: list[str]) -> bool:
    perplexities = {}
    for dtype in ("float32", "bfloat16"):
        scorer = Scorer(folder, device="cuda", dtype=dtype)
        scores = scorer.score(texts)
        tokens = sum(len(each.nll) for each in scores)
        perplexities[dtype] = math.exp(sum(each.nll_sum for each in scores) / tokens)
        print(f"{dtype}, {scorer.path} path: perplexity {perplexities[dtype]:.3f}, {tokens} tokens")
    gap = abs(perplexities["bfloat16"] / perplexities["float32"] - 1)
    print(f"They are {gap:.4%} apart.")
    return gap <= 1e-3


def main() -> int:
    parser = options(__doc__, window=2048, size=64)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, ", end="")
    print(f"transformers {transformers.__version__}")
    texts = articles(args.data, sys.maxsize)
    held_out, training = texts[:HELD_OUT_ARTICLES], texts[HELD_OUT_ARTICLES:]
    tokenizer = train_tokenizer(training)
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "llama-1b")
        train_model(tokenizer.encode("".join(training))).save_pretrained(small)
        with torch.device("cuda"):
            LlamaForCausalLM(ONE_BILLION).bfloat16().save_pretrained(large)
        for folder in (small, large):
            tokenizer.save_pretrained(folder)
        precise = precision_holds(small, held_out)
        torch.cuda.empty_cache()
        setup = Setup(str(large), "cuda", "bfloat16")
        agreed = compare(setup, chosen_workloads(args), args.repeats)
    return int(not (precise and agreed))


if __name__ == "__main__":
    sys.exit(main())
