"""Tiny tokenizers and random models, built offline."""

from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

VOCABULARY_SIZE = 384
SPECIALS = ["<s>", "</s>", "<|turn|>", "<|end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
TRAINING_TEXT = [
    "Answer the question. Answer it in the language of the text, and then read the next one.",
    "The sun rises in the east and sets in the west. The cat sat on the mat with the other cats.",
    "Der Hund schläft unter dem Tisch, und die Katze sitzt auf dem Dach in der Sonne.",
    "El río cruza la ciudad y los niños juegan en la plaza por la tarde.",
] * 2


@cache
def _trained():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=SPECIALS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(TRAINING_TEXT, trainer)
    return backend.to_str()


def tiny_tokenizer(*, bos="<s>", eos="</s>", adds_bos=False, chat_template=CHAT_TEMPLATE):
    """A byte-level BPE tokenizer, so it loses no text."""
    backend = Tokenizer.from_str(_trained())
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, chat_template=chat_template
    )


def tiny_model(*, seed=0, window=64, vocabulary_size=VOCABULARY_SIZE):
    config = LlamaConfig(
        vocab_size=vocabulary_size,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=window,
        initializer_range=0.2,  # large enough that the context moves the losses
        bos_token_id=0,
        eos_token_id=1,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return LlamaForCausalLM(config).eval()


def save_tiny_checkpoint(folder, *, seed=0, window=64, with_tokenizer=True):
    tiny_model(seed=seed, window=window).save_pretrained(folder)
    if with_tokenizer:
        tiny_tokenizer().save_pretrained(folder)
    return Path(folder)
