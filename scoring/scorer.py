"""The library's front door: texts in, the loss of every token out."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import Module
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pplflow.config.choices import DTypeName, Kind, ProtocolName
from pplflow.config.errors import InputError
from pplflow.scoring.arguments import Location, as_tokenizer, each_chat, each_pair, each_text
from pplflow.scoring.encoder import Encoder
from pplflow.scoring.engine import Engine
from pplflow.scoring.limits import config_limit, context_limit, saved_dtype
from pplflow.scoring.loading import resolve_device
from pplflow.scoring.losses import (
    AnyEngine,
    check_temperature,
    in_groups,
    load_engine,
    score_sequences,
)
from pplflow.scoring.protocols import resolve_protocol
from pplflow.scoring.sequences import Encoded, Losses, TokenIds
from pplflow.scoring.sources import locate, tokenizer_folder
from pplflow.scoring.textbook import exp_of_mean
from pplflow.scoring.windows import is_cut

Chat = Sequence[Mapping[str, Any]] | Mapping[str, Any]

_CHARACTERS_PER_BATCH = 1 << 19


@dataclass(frozen=True, slots=True, eq=False)
class Score:
    """The scored tokens of a text, an ending or a chat. With none, the ratios are NaN."""

    token_ids: TokenIds
    nll: NDArray[np.float32]  # in nats, one for each of token_ids
    bytes: int  # of the source text that these tokens stand for
    words: int
    altered: bool  # the tokenizer dropped or rewrote some text, which flatters bpb
    cut: bool  # the context of an ending was too long for the window
    greedy: bool | None  # whether greedy decoding gives this completion

    @property
    def nll_sum(self) -> float:
        return float(self.nll.sum(dtype=np.float64))

    @property
    def ppl(self) -> float:
        return float(exp_of_mean(self.nll_sum, len(self.nll)))

    @property
    def bpb(self) -> float:
        return self.nll_sum / math.log(2) / self.bytes if self.bytes else math.nan


class Scorer:
    """Scores text with a Hub model, a folder, or a model and tokenizer already in memory.

    A model in memory is scored where and as it is, with the weights that it has at each call.
    """

    def __init__(
        self,
        model: Location | PreTrainedModel,
        tokenizer: Location | PreTrainedTokenizerBase | None = None,
        *,
        protocol: ProtocolName = "sliding",
        window: int | None = None,
        stride: int | None = None,
        device: str | torch.device = "auto",
        dtype: DTypeName | torch.dtype | None = None,
        temperature: float = 1.0,
        start_token: bool = True,
        batch_tokens: int | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        check_temperature(temperature)
        self._engine: AnyEngine
        if isinstance(model, str | os.PathLike):
            device = resolve_device(str(device))
            dtype = _dtype_name(dtype) if dtype else None
            source = locate(os.fspath(model))
            limit = context_limit(source, trust_remote_code)
            self.protocol = resolve_protocol(protocol, limit=limit, window=window, stride=stride)
            tokenizer = tokenizer_folder(source) if tokenizer is None else tokenizer
            self.tokenizer = as_tokenizer(tokenizer, trust_remote_code)
            self._engine = load_engine(
                source,
                self.protocol,
                device=device,
                dtype=dtype or ("float32" if device == "cpu" else saved_dtype(source)),
                temperature=temperature,
                batch_tokens=batch_tokens,
                trust_remote_code=trust_remote_code,
            )
        else:
            if tokenizer is None:
                raise InputError("A model in memory needs its tokenizer: Scorer(model, tokenizer).")
            inner = _inner(model)
            _require_as_it_is(inner, str(device), dtype)
            limit = config_limit(inner.config)
            self.protocol = resolve_protocol(protocol, limit=limit, window=window, stride=stride)
            self.tokenizer = as_tokenizer(tokenizer, trust_remote_code)
            self._engine = Engine(
                model,
                window=self.protocol.window,
                temperature=temperature,
                batch_tokens=batch_tokens,
                lent=True,
            )
        self._encoder = Encoder(self.tokenizer, self.protocol, start_token=start_token)

    @property
    def path(self) -> str:
        """How the losses are computed: "tuned", "plain" or "n-gram"."""
        return self._engine.path

    @property
    def fallback_reason(self) -> str | None:
        """Why the model is on the plain path, if it is."""
        return self._engine.fallback_reason

    def token_bytes(self, token_ids: Iterable[int]) -> list[bytes]:
        """The bytes of each token, which may be part of a character."""
        vocabulary = self._encoder.vocabulary()
        return [vocabulary[index] for index in token_ids]

    def score(self, texts: Iterable[str]) -> list[Score]:
        """Score each text by itself."""
        return [each for (each,) in self._score("text", ((it, ()) for it in each_text(texts)))]

    def score_choices(self, items: Iterable[tuple[str, Sequence[str]]]) -> list[list[Score]]:
        """Score each ending after its context. An ending carries its own leading space."""
        pairs = each_pair(items, "endings")
        return self._score("choice", ((context, [*each_text(it)]) for context, it in pairs))

    def score_completions(self, pairs: Iterable[tuple[str, str]]) -> list[Score]:
        """Score each completion after its prompt, and say whether it is the greedy one."""
        items = ((prompt, [*each_text([it])]) for prompt, it in each_pair(pairs, "completion"))
        return [each for (each,) in self._score("completion", items)]

    def score_chats(self, chats: Iterable[Chat]) -> list[Score]:
        """Score the assistant's turns. A chat is its messages, or {"messages":, "tools":}."""
        items = ((json.dumps(chat), ()) for chat in each_chat(chats))
        return [each for (each,) in self._score("chat", items)]

    def _score(self, kind: Kind, items: Iterable[tuple[str, Sequence[str]]]) -> list[list[Score]]:
        scores = []
        for batch in in_groups(items, _characters, _CHARACTERS_PER_BATCH):
            texts, endings = zip(*batch, strict=True)
            documents = self._encoder.encode(kind, texts, endings)
            flat = [each for document in documents for each in document]
            sequences = [each.sequence for each in flat]
            losses = score_sequences(self._engine, self.protocol, sequences, kind)
            results = (self._result(kind, *pair) for pair in zip(flat, losses, strict=True))
            scores += [list(islice(results, len(document))) for document in documents]
        return scores

    def _result(self, kind: Kind, encoded: Encoded, losses: Losses) -> Score:
        sequence = encoded.sequence
        length = len(sequence.prefix) + len(sequence.ids)
        return Score(
            token_ids=sequence.ids[sequence.scored],
            nll=losses.nll,
            bytes=encoded.bytes,
            words=encoded.words,
            altered=encoded.altered,
            cut=kind in ("choice", "completion") and is_cut(length, self.protocol),
            greedy=None if losses.greedy is None else bool(losses.greedy.all()),
        )


def _inner(model: object) -> PreTrainedModel:
    """Found also inside wrappers such as DistributedDataParallel."""
    for module in model.modules() if isinstance(model, Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise InputError(f"A {type(model).__name__} is not a transformers model. Pass one that is.")


def _dtype_name(dtype: DTypeName | torch.dtype) -> DTypeName:
    names: tuple[DTypeName, ...] = get_args(DTypeName)
    for name in names:
        if dtype in (name, getattr(torch, name)):
            return name
    raise InputError(f"Cannot score in {dtype}. Choose one of {', '.join(names)}.")


def _require_as_it_is(
    model: PreTrainedModel, device: str, dtype: DTypeName | torch.dtype | None
) -> None:
    is_there = device in ("auto", model.device.type, str(model.device))
    if not is_there or (dtype and getattr(torch, _dtype_name(dtype)) != model.dtype):
        raise InputError(
            "A model in memory keeps its device and dtype. Change them with model.to(...)."
        )


def _characters(item: tuple[str, Sequence[str]]) -> int:
    text, endings = item
    return 1 + len(text) + sum(len(text) + len(ending) for ending in endings)
