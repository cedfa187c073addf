"""Train a tiny model on generated text in five languages, with two faults planted in the run."""

import json
import random
from pathlib import Path

import torch
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

STEPS, SAVE_EVERY, BATCH, WINDOW = 1200, 40, 20, 48
LEARNING_RATE = 3e-3
SPIKE, SPIKE_FACTOR = range(636, 641), 5  # a brief fault of the learning rate
SPANISH_UNTIL = 920  # after this step, Spanish silently leaves the training mix

PHRASES = yaml.safe_load(Path(__file__).with_name("phrases.yaml").read_bytes())
SLICES = [(language, domain) for language in PHRASES for domain in PHRASES[language]]


def document(rng: random.Random, language: str, domain: str) -> str:
    lists = [phrases.split("|") for phrases in PHRASES[language][domain]]
    space = "" if language == "ja" else " "
    return space.join(rng.choice(phrases) for _ in range(4) for phrases in lists)


def write_held_out(file: Path) -> None:
    rng = random.Random("held out")
    with file.open("w", encoding="utf-8") as lines:
        for language, domain in SLICES:
            for number in range(40):
                labels = {"language": language, "domain": domain}
                row = {"id": f"{language}-{domain}-{number}", "text": document(rng, **labels)}
                print(json.dumps(row | labels, ensure_ascii=False), file=lines)


def train(folder: Path) -> None:
    """Save checkpoints as transformers' Trainer does, the log with them."""
    rng = random.Random("training")
    torch.manual_seed(0)
    disable_progress_bar()
    tokenizer = _tokenizer([document(rng, *labels) for labels in SLICES * 50])
    model = _model(len(tokenizer))
    optimizer = torch.optim.AdamW(model.parameters())
    log = []
    for step in range(1, STEPS + 1):
        mix = [labels for labels in SLICES if labels[0] != "es" or step <= SPANISH_UNTIL]
        texts = ["<s>" + document(rng, *mix[row % len(mix)]) for row in range(BATCH)]
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=WINDOW, return_tensors="pt"
        )
        rate = LEARNING_RATE * (SPIKE_FACTOR if step in SPIKE else 1)
        optimizer.param_groups[0]["lr"] = rate
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        loss = model(batch["input_ids"], labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        log.append({"step": step, "loss": loss.item(), "learning_rate": rate})
        if step % SAVE_EVERY == 0:
            checkpoint = folder / f"checkpoint-{step}"
            model.save_pretrained(checkpoint)
            tokenizer.save_pretrained(checkpoint)
            state = {"global_step": step, "log_history": log}
            (checkpoint / "trainer_state.json").write_text(json.dumps(state))


def _tokenizer(texts: list[str]) -> PreTrainedTokenizerFast:
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=["<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", pad_token="<s>")


def _model(vocabulary_size: int) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=vocabulary_size,
        hidden_size=48,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=WINDOW,
        bos_token_id=0,
        eos_token_id=0,
    )
    return LlamaForCausalLM(config)
