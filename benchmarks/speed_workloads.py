"""The four workloads of the speed benchmarks, and the arithmetic that each cannot do without."""

import gzip
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from pplflow.config.choices import ProtocolName
from pplflow.scoring.batches import by_prefix, pack
from pplflow.scoring.encoder import Encoder
from pplflow.scoring.protocols import resolve_protocol
from pplflow.scoring.windows import windows

NAMES = ("long", "stride", "sentences", "hellaswag")


@dataclass(frozen=True)
class Workload:
    name: str
    protocol: ProtocolName
    window: int
    stride: int
    texts: list[str]
    endings: list[list[str]] | None = None


def load_workload(name: str, data: Path, window: int, size: float) -> Workload:
    """At size 1, each takes a small model a few seconds on two cores."""
    if name == "long":
        return Workload(name, "lm-eval", window, window, articles(data, int(19_000 * size)))
    if name == "stride":
        return Workload(name, "sliding", window, window // 2, articles(data, int(14_000 * size)))
    if name == "sentences":
        lines = (data / "multilingual/ntrex_sentences.en.txt").read_text("utf-8").splitlines()
        return Workload(name, "lm-eval", window, window, _spread(lines, int(128 * size)))
    with gzip.open(data / "choice/hellaswag_val_full.jsonl.gz") as file:
        items = _spread([json.loads(line) for line in file], int(20 * size))
    contexts = [f"{item['activity_label']}: {item['ctx']}" for item in items]
    endings = [[f" {ending}" for ending in item["endings"]] for item in items]
    return Workload(name, "lm-eval", window, window, contexts, endings)


def articles(data: Path, characters: int) -> list[str]:
    """The first WikiText-2 test articles, up to a total length."""
    texts = []
    with (data / "wikitext2/articles.detokenized.jsonl").open("rb") as file:
        for line in file:
            if characters > 0:
                texts.append(json.loads(line)["text"][:characters])
                characters -= len(texts[-1])
    return texts


def _spread(items: list, count: int) -> list:
    """An even sample, since the files are sorted by source."""
    count = min(max(count, 1), len(items))
    return [items[i * len(items) // count] for i in range(count)]


def necessary_work(model_name: str, workload: Workload) -> tuple[int, float]:
    """Scored tokens, and floating-point operations in the matrix products that they need.

    Not counted: padding, repeated prefixes, hidden attention, and all that the last layer and
    the output layer could do at unscored positions beyond keys and values.
    """
    config = AutoConfig.from_pretrained(model_name)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    depth, heads = config.num_hidden_layers, config.num_attention_heads
    layers = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
    layer = sum(weight.numel() for weight in layers[0].parameters() if weight.ndim == 2)
    width = getattr(config, "head_dim", config.hidden_size // heads)
    keys_and_values = 2 * config.hidden_size * width * getattr(config, "num_key_value_heads", heads)
    head = model.get_output_embeddings().weight.numel()

    protocol = resolve_protocol(
        workload.protocol, limit=None, window=workload.window, stride=workload.stride
    )
    kind = "choice" if workload.endings else "text"
    endings = workload.endings or [()] * len(workload.texts)
    encoder = Encoder(AutoTokenizer.from_pretrained(model_name), protocol)
    encoded = [each for item in encoder.encode(kind, workload.texts, endings) for each in item]
    planned = [window for each in encoded for window in windows(each.sequence, protocol, kind)]
    (batch,) = pack(planned, by_prefix(planned, range(len(planned))), 2**40)

    seen = batch.positions + 1
    products = (
        len(seen) * ((depth - 1) * layer + keys_and_values)
        + len(batch.scored) * (layer - keys_and_values + head)
        + 2 * heads * width * int((depth - 1) * seen.sum() + seen[batch.scored].sum())
    )
    return len(batch.targets), 2.0 * products
