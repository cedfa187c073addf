import random
import unicodedata

import pytest
from tiny_models import TRAINING_TEXT, tiny_tokenizer
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from pplflow.config.errors import InputError
from pplflow.scoring.encoder import Encoder, load_tokenizer
from pplflow.scoring.protocols import resolve_protocol
from pplflow.scoring.tokenizing import TextTokenizer

BOS, EOS = 0, 1
AWKWARD = ["👩‍👩‍👧 ok", "ภาษาไทย", unicodedata.normalize("NFD", "Tiếng Việt"), " a\tb\r\n\x00 "]


def encoder_of(tokenizer, protocol="sliding", window=8, stride=None, **options):
    protocol = resolve_protocol(protocol, limit=None, window=window, stride=stride)
    return Encoder(tokenizer, protocol, **options)


def encode(tokenizer, text, *settings, **options):
    return encoder_of(tokenizer, *settings, **options).encode("text", [text])[0][0]


def endings_of(tokenizer, context, endings, protocol="sliding"):
    return encoder_of(tokenizer, protocol).encode("choice", [context], [endings])[0]


def scored_text(tokenizer, encoded):
    return tokenizer.decode(encoded.sequence.ids[encoded.sequence.scored].tolist())


def sentencepiece_tokenizer():
    """As Llama 2's: a mark for each space and one in front, and bytes for unknown characters."""
    tokens = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abt", "▁a", "▁at"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁a", "t")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def folding_tokenizer():
    vocabulary = {"<s>": 0, "[UNK]": 1, "▁the": 2, "▁cat": 3}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    backend.normalizer = normalizers.Lowercase()
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", unk_token="[UNK]")


@pytest.mark.parametrize(
    ("options", "prefix", "repeats"),
    [
        ({"adds_bos": True}, (BOS,), True),
        ({}, (BOS,), False),
        ({"bos": None}, (EOS,), False),
        ({"bos": None, "eos": None}, (), False),
    ],
)
def test_a_text_gets_exactly_one_start_token(options, prefix, repeats):
    sequence = encode(tiny_tokenizer(**options), "The sun rises").sequence
    assert (sequence.prefix, sequence.prefix_repeats) == (prefix, repeats)
    assert not {BOS, EOS} & set(sequence.ids.tolist())
    assert sequence.scored.tolist() == [bool(prefix)] + [True] * (len(sequence.ids) - 1)


def test_each_protocol_frames_a_text_in_its_own_way():
    plain, adding = tiny_tokenizer(), tiny_tokenizer()
    adding.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )

    def frame(tokenizer, protocol):
        sequence = encode(tokenizer, "The sun", protocol).sequence
        return sequence.prefix, sequence.prefix_repeats, sequence.ids[-1] == EOS

    assert frame(plain, "lm-eval") == frame(adding, "lm-eval") == ((BOS,), False, False)
    assert frame(plain, "transformers") == frame(plain, "llama.cpp") == ((), False, False)
    assert frame(adding, "transformers") == ((BOS,), False, True)
    assert frame(adding, "llama.cpp") == ((BOS,), True, False)


def test_a_special_token_s_literal_is_text_only_under_sliding():
    tokenizer = tiny_tokenizer()
    assert EOS not in encode(tokenizer, "a</s>b").sequence.ids
    parsed = encode(tokenizer, "a</s>b", "lm-eval")
    assert EOS in parsed.sequence.ids
    assert not parsed.altered


@pytest.mark.parametrize("make", [tiny_tokenizer, sentencepiece_tokenizer, ByT5Tokenizer])
@pytest.mark.parametrize("text", AWKWARD)
def test_bytes_and_words_are_counted_on_the_source_text(make, text):
    encoded = encode(make(), text)
    assert (encoded.bytes, encoded.words) == (len(text.encode()), len(text.split()))
    assert not encoded.altered


@pytest.mark.parametrize(("make", "added"), [(tiny_tokenizer, ""), (sentencepiece_tokenizer, " ")])
def test_the_vocabulary_joins_back_into_the_text(make, added):
    text = "at " + "".join(AWKWARD)
    encoder = encoder_of(make())
    ids = encoder.encode("text", [text])[0][0].sequence.ids
    assert b"".join(encoder.vocabulary()[index] for index in ids).decode() == added + text


@pytest.mark.parametrize(
    ("make", "text", "altered"),
    [
        (folding_tokenizer, "the cat", False),
        (folding_tokenizer, "The cat", True),
        (folding_tokenizer, "the dog", True),
        (sentencepiece_tokenizer, "a▁b", True),
    ],
)
def test_text_that_the_tokenizer_rewrites_is_reported(make, text, altered):
    encoded = encode(make(), text)
    assert (encoded.altered, encoded.bytes) == (altered, len(text.encode()))


@pytest.mark.parametrize("protocol", ["transformers", "llama.cpp"])
def test_only_the_scored_part_of_a_text_counts_in_its_bytes(protocol):
    encoder = encoder_of(tiny_tokenizer(), protocol)
    (encoded,) = encoder.encode("text", [" ".join(TRAINING_TEXT + AWKWARD)])[0]
    ids = encoded.sequence.ids[encoded.sequence.scored]
    assert 0 < len(ids) < len(encoded.sequence.ids)
    assert encoded.bytes == sum(len(encoder.vocabulary()[index]) for index in ids)


def test_the_scored_part_of_rewritten_text_is_measured_on_the_source():
    encoded = encode(folding_tokenizer(), "THE cat the Käfer the cat THE", "llama.cpp", 4)
    assert (encoded.bytes, encoded.words) == (len(" Käfer".encode()), 1)


def test_without_a_start_token_the_first_token_s_bytes_do_not_count():
    encoded = encode(tiny_tokenizer(adds_bos=True), "The sun rises", start_token=False)
    assert (encoded.sequence.prefix, encoded.sequence.prefix_repeats) == ((), False)
    assert (encoded.bytes, encoded.words) == (len(" sun rises"), 2)


def test_padding_and_truncation_change_nothing_and_are_left_as_they_were():
    plain, set_up = tiny_tokenizer(), tiny_tokenizer()
    set_up.pad_token, set_up.padding_side, set_up.model_max_length = "</s>", "left", 4
    set_up.backend_tokenizer.enable_truncation(4)
    set_up.backend_tokenizer.enable_padding(length=99)
    text = TRAINING_TEXT[0]
    assert encode(set_up, text).sequence.ids.tolist() == plain.encode(text)
    for kind in ("text", "chat"):
        assert encoder_of(set_up).fingerprint(kind) == encoder_of(plain).fingerprint(kind)
    assert set_up.backend_tokenizer.truncation["max_length"] == 4


def test_the_fingerprint_changes_only_with_what_changes_the_tokens(tmp_path):
    def fingerprint(kind, *settings, tokenizer=None):
        return encoder_of(tokenizer or tiny_tokenizer(), *settings).fingerprint(kind)

    tiny_tokenizer().save_pretrained(tmp_path)
    grown = tiny_tokenizer()
    grown.add_tokens(["sunrise"])
    retemplated = tiny_tokenizer(chat_template="{{ messages }}")
    text = fingerprint("text")
    assert text == fingerprint("text", tokenizer=load_tokenizer(tmp_path))
    assert text == fingerprint("text", "sliding", 32, 5)
    assert text == fingerprint("text", tokenizer=retemplated)
    assert fingerprint("choice") == fingerprint("choice", "llama.cpp", 32)
    different = [
        text,
        fingerprint("text", "lm-eval"),
        fingerprint("text", "transformers", 8),
        fingerprint("text", "transformers", 16),
        fingerprint("text", "llama.cpp", 8),
        fingerprint("text", tokenizer=grown),
        fingerprint("text", tokenizer=tiny_tokenizer(adds_bos=True)),
        fingerprint("text", tokenizer=tiny_tokenizer(bos=None)),
        fingerprint("chat"),
        fingerprint("chat", tokenizer=retemplated),
    ]
    assert len(set(different)) == len(different)


@pytest.mark.parametrize("make", [tiny_tokenizer, sentencepiece_tokenizer, folding_tokenizer])
def test_a_very_long_text_gets_the_tokens_that_it_would_in_one_piece(make):
    rng, tokenizer = random.Random(0), make()
    words = [*" ".join(TRAINING_TEXT).split(), *AWKWARD, "at", "'s", "12345"]
    gaps = [" ", " ", "  ", "\n", "\n\n", " \n", ""]
    text = "".join(rng.choice(words) + rng.choice(gaps) for _ in range(70_000))
    texts = ["at", text, "the cat"]
    assert TextTokenizer(tokenizer).ids(texts, parse_specials=True) == tokenizer(texts).input_ids


def test_a_lone_surrogate_is_refused():
    with pytest.raises(InputError, match="Unicode"):
        encode(tiny_tokenizer(), "caf\udce9")


def test_a_folder_whose_vocabulary_is_missing_is_refused(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    with pytest.raises(InputError, match="--tokenizer"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("protocol", ["sliding", "lm-eval", "transformers", "llama.cpp"])
def test_only_the_ending_is_scored_under_every_protocol(protocol):
    tokenizer = tiny_tokenizer()
    endings = [" rises in the east.", " schläft</s>"]
    for ending, each in zip(
        endings, endings_of(tokenizer, "The sun", endings, protocol), strict=True
    ):
        assert scored_text(tokenizer, each) == ending
        assert (each.bytes, each.words) == (len(ending.encode()), len(ending.split()))
        assert each.sequence.prefix == ()
        assert EOS not in each.sequence.ids


def test_a_context_gets_bos_only_if_the_tokenizer_adds_it_or_it_is_empty():
    assert endings_of(tiny_tokenizer(adds_bos=True), "The", [" sun"])[0].sequence.prefix == (BOS,)
    assert endings_of(tiny_tokenizer(), "", ["The sun"])[0].sequence.prefix == (BOS,)
    with pytest.raises(InputError, match="no start token"):
        endings_of(tiny_tokenizer(bos=None, eos=None), "", ["The sun"])


@pytest.mark.parametrize("make", [tiny_tokenizer, sentencepiece_tokenizer])
def test_a_space_that_closes_the_context_belongs_to_the_ending(make):
    (moved,), (placed,) = endings_of(make(), "a cat ", ["at"]), endings_of(make(), "a cat", [" at"])
    assert moved.sequence.ids.tolist() == placed.sequence.ids.tolist() == make().encode("a cat at")
    assert moved.sequence.scored.tolist() == placed.sequence.scored.tolist()
    assert moved.bytes == placed.bytes == 3


def test_a_line_break_that_closes_the_prompt_is_not_scored():
    tokenizer = tiny_tokenizer()
    assert scored_text(tokenizer, endings_of(tokenizer, "Where?\n", ["East"])[0]) == "East"


def test_endings_are_compared_from_the_token_that_one_of_them_merges_into():
    tokenizer = tiny_tokenizer()
    assert len(tokenizer.encode("Answer")) == 1
    merged, apart = endings_of(tokenizer, "The sun\nAns", ["wer", " it"])
    assert [scored_text(tokenizer, each) for each in (merged, apart)] == ["Answer", "Ans it"]
    assert (merged.bytes, apart.bytes) == (6, 6)


def test_an_empty_ending_is_scored_as_the_end_of_the_text():
    tokenizer = tiny_tokenizer()
    assert scored_text(tokenizer, endings_of(tokenizer, "The sun", ["", " sets"])[0]) == "</s>"
    assert scored_text(tokenizer, endings_of(tokenizer, "Ans", ["", "wer"])[0]) == "Ans</s>"
    with pytest.raises(InputError, match="no tokens"):
        endings_of(tiny_tokenizer(eos=None), "The sun", [""])
