import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny_models import TRAINING_TEXT, save_tiny_checkpoint, tiny_model, tiny_tokenizer

from pplflow.config.errors import InputError
from pplflow.scoring import Scorer
from pplflow.scoring.encoder import Encoder
from pplflow.scoring.losses import load_engine, score_sequences
from pplflow.scoring.protocols import resolve_protocol
from pplflow.scoring.sources import locate

BOS = 0
LONG = " ".join(TRAINING_TEXT)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("model"))


@torch.no_grad()
def own_losses(model, ids, temperature=1.0):
    """The model's loss for each token but the first, from one plain call."""
    logits = model(torch.tensor([ids[:-1]])).logits[0].double() / temperature
    return (-logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]).tolist()


def one_window_at_a_time(model, ids, window, stride, bos_in_every_window):
    losses, start = [], 0
    while len(losses) < len(ids) - 1:
        part = ids[start : start + window + 1]
        if bos_in_every_window:
            part[0] = BOS
        losses += own_losses(model, part)[len(losses) - start :]
        start += stride
    return losses


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("stride", [1, 8, 16])
def test_sliding_gives_the_losses_of_one_window_at_a_time(model, adds_bos, stride):
    tokenizer = tiny_tokenizer(adds_bos=adds_bos)
    texts = ["東" * 5 + "x" * extra for extra in (0, 1, 2, 17, 18)]  # 15 to 33 tokens
    scores = Scorer(model, tokenizer, window=16, stride=stride).score(texts)
    assert [len(score.nll) for score in scores] == [15, 16, 17, 32, 33]
    for text, score in zip(texts, scores, strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False)
        expected = one_window_at_a_time(model, [BOS, *ids], 16, stride, adds_bos)
        assert score.token_ids.tolist() == ids
        assert score.nll == pytest.approx(expected, abs=1e-4)
        assert score.ppl == pytest.approx(math.exp(np.mean(expected)), rel=1e-4)
        assert score.bpb == pytest.approx(
            sum(expected) / math.log(2) / len(text.encode()), rel=1e-4
        )


@pytest.mark.parametrize("batch_tokens", [1, 100, None])
def test_a_text_s_losses_do_not_depend_on_its_neighbours(model, batch_tokens):
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    scorer = Scorer(model, tokenizer, batch_tokens=batch_tokens)
    texts = ["The sun rises", LONG, "", LONG, "The sun rises"]
    for text, together in zip(texts, scorer.score(iter(texts)), strict=True):
        assert together.nll == pytest.approx(scorer.score([text])[0].nll, abs=1e-4)


def test_nothing_to_score_gives_no_perplexity(folder):
    scorer = Scorer(folder)
    (empty,) = scorer.score([""])
    assert len(empty.nll) == 0
    assert math.isnan(empty.ppl)
    assert scorer.score([]) == []


def test_without_a_start_token_the_loss_is_the_one_that_transformers_reports(model):
    ids = torch.tensor([tiny_tokenizer().encode(TRAINING_TEXT[0])])
    (score,) = Scorer(model, tiny_tokenizer(), start_token=False).score(TRAINING_TEXT[:1])
    assert score.nll.mean() == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-5)


@pytest.mark.parametrize("temperature", [0.5, 2.0])
def test_temperature_divides_the_logits(model, folder, temperature):
    (score,) = Scorer(folder, device="cpu", temperature=temperature).score(TRAINING_TEXT[:1])
    expected = own_losses(model, [BOS, *score.token_ids.tolist()], temperature)
    assert score.nll == pytest.approx(expected, abs=1e-4)


def test_a_loss_past_the_range_of_a_float_gives_an_infinite_perplexity(model):
    (score,) = Scorer(model, tiny_tokenizer(), temperature=1e-3).score(TRAINING_TEXT[:1])
    assert 710 < score.nll.mean() < math.inf
    assert score.ppl == math.inf


@pytest.mark.parametrize("protocol", ["sliding", "llama.cpp"])
def test_endings_are_scored_after_their_context_which_is_cut_on_the_left(model, protocol):
    tokenizer, endings = tiny_tokenizer(), [" in the east.", " in the west and sets."]
    items = [("The sun rises", endings), (LONG, endings)]
    choices = Scorer(model, tokenizer, protocol=protocol, window=32).score_choices(items)
    for (context, _), scores in zip(items, choices, strict=True):
        for ending, score in zip(endings, scores, strict=True):
            losses = own_losses(model, tokenizer.encode(context + ending)[-33:])
            assert score.nll == pytest.approx(losses[-len(tokenizer.encode(ending)) :], abs=1e-4)
            assert score.cut == (context == LONG)


def test_equal_endings_tie_exactly_though_a_batch_ends_between_them(model):
    rng, words = random.Random(0), LONG.split()
    contexts = (" ".join(rng.choices(words, k=rng.randint(5, 20))) for _ in range(60))
    items = [(context, [" in the east."] * 5) for context in contexts]
    choices = Scorer(model, tiny_tokenizer(), batch_tokens=100).score_choices(items)
    assert {len({ending.nll_sum for ending in item}) for item in choices} == {1}


def test_a_chat_s_losses_are_those_of_the_assistant_s_tokens(model):
    tokenizer = tiny_tokenizer()
    chat = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "The east."}]
    as_list, as_object = Scorer(model, tokenizer).score_chats([chat, {"messages": chat}])
    ids = tokenizer.apply_chat_template(chat)["input_ids"][:-1]  # all but the closing line break
    expected = own_losses(model, ids)[-len(tokenizer.encode("The east.<|end|>")) :]
    assert as_list.nll == pytest.approx(expected, abs=1e-4)
    assert as_object.nll == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["sliding", "lm-eval", "transformers", "llama.cpp"])
def test_a_document_divided_among_tasks_gets_its_undivided_losses(folder, name):
    protocol = resolve_protocol(name, limit=64, window=16)
    engine = load_engine(locate(str(folder)), protocol, device="cpu", dtype="float32")
    whole = Encoder(tiny_tokenizer(adds_bos=True), protocol).encode("text", [LONG])[0][0].sequence
    part_of = np.arange(len(whole.ids)) // 37
    parts = [replace(whole, scored=whole.scored & (part_of == part)) for part in set(part_of)]
    progress = []
    (undivided,) = score_sequences(engine, protocol, [whole], "text", on_progress=progress.append)
    divided = [each.nll for each in score_sequences(engine, protocol, parts, "text")]
    assert np.concatenate(divided) == pytest.approx(undivided.nll, abs=1e-4)
    assert sum(progress) == len(undivided.nll) == whole.scored.sum()


def test_a_model_in_training_is_scored_with_its_current_weights_and_keeps_training():
    model, tokenizer = tiny_model().train(), tiny_tokenizer()
    scorer = Scorer(model, tokenizer)
    before = scorer.score(TRAINING_TEXT[:1])[0].ppl
    ids = torch.tensor([[BOS, *tokenizer.encode(TRAINING_TEXT[0])]])
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    (after,) = scorer.score(TRAINING_TEXT[:1])
    assert model.training
    assert after.ppl < before
    assert after.nll == pytest.approx(own_losses(model.eval(), ids[0].tolist()), abs=1e-4)


def test_a_separate_tokenizer_serves_a_folder_that_has_none(folder, tmp_path):
    bare = save_tiny_checkpoint(tmp_path, with_tokenizer=False)
    with pytest.raises(InputError, match="--tokenizer"):
        Scorer(bare)
    assert (
        Scorer(bare, folder).score(["The sun"])[0].ppl == Scorer(folder).score(["The sun"])[0].ppl
    )


def test_a_device_and_dtype_may_be_torch_s_own_or_those_that_the_model_has(model, folder):
    settings = {"device": torch.device("cpu"), "dtype": torch.float32}
    (lent,) = Scorer(model, tiny_tokenizer(), **settings).score(["The sun"])
    (loaded,) = Scorer(folder, **settings).score(["The sun"])
    assert lent.nll == pytest.approx(loaded.nll, abs=1e-5)


def test_embeddings_padded_past_the_tokenizer_count_in_the_losses(tmp_path):
    padded = tiny_model(vocabulary_size=512)
    padded.save_pretrained(tmp_path)
    (score,) = Scorer(tmp_path, tiny_tokenizer(), device="cpu").score(TRAINING_TEXT[:1])
    expected = own_losses(padded, [BOS, *score.token_ids.tolist()])
    assert score.nll == pytest.approx(expected, abs=1e-4)


def test_misuse_is_refused_with_its_cause(model, folder):
    scorer = Scorer(folder)
    for call, cause in [
        (lambda: scorer.score("The sun"), "not one string"),
        (lambda: scorer.score([None]), "Only strings"),
        (lambda: scorer.score({"text": ["The sun"]}), "not a dict"),
        (lambda: scorer.score_completions([{"prompt": "The", "completion": " sun"}]), "pairs"),
        (lambda: scorer.score_completions(("It", "'s")), "pairs"),
        (lambda: scorer.score_choices(("The", [" sun", " cat"])), "pairs"),
        (lambda: scorer.score_chats([{"role": "user", "content": "Hi"}]), "list of chats"),
        (lambda: Scorer(folder, dtype="bf16"), "Choose one of float32"),
        (lambda: Scorer(tiny_tokenizer(), model), "not a transformers model"),
        (lambda: Scorer(model, tiny_tokenizer().backend_tokenizer), "not a transformers tokenizer"),
        (lambda: Scorer(model, tiny_tokenizer(), device="cuda"), "keeps its device and dtype"),
        (lambda: scorer.score_choices([("The", " sun")]), "not one string"),
        (lambda: scorer.score_choices([("The", [])]), "no endings"),
        (lambda: Scorer(folder, window=65), "limit of 64"),
        (lambda: Scorer(folder, temperature=0), "above 0"),
        (lambda: Scorer(model), "needs its tokenizer"),
        (lambda: Scorer(model, tiny_tokenizer(), dtype="bfloat16"), "keeps its device and dtype"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()


def test_gpt2_gives_the_textbook_s_perplexities_and_lambada_style_greedy_answers():
    expected = {
        "The sun rises in the east.": 36.08,
        "Sun the east in rises the.": 2910.07,
        "Dog car fly table sky blue red.": 4018.8,
    }
    scorer = Scorer("openai-community/gpt2", device="cpu", start_token=False)
    found = [score.ppl for score in scorer.score(list(expected))]
    assert found == pytest.approx(list(expected.values()), rel=1e-3)
    prompt = "He is the President of the United"
    pairs = [(prompt, " States"), (prompt, " States banana")]
    assert [score.greedy for score in scorer.score_completions(pairs)] == [True, False]
