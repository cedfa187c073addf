"""Check what a caller of the library hands over, where iterating would score the wrong text."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from pplflow.config.errors import InputError
from pplflow.scoring.sources import locate_tokenizer
from pplflow.scoring.tokenizing import load_tokenizer

Location = str | os.PathLike[str]


def as_tokenizer(
    tokenizer: Location | PreTrainedTokenizerBase, trust_remote_code: bool = False
) -> PreTrainedTokenizerBase:
    if isinstance(tokenizer, str | os.PathLike):
        return load_tokenizer(locate_tokenizer(os.fspath(tokenizer)), trust_remote_code)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(
            f"A {type(tokenizer).__name__} is not a transformers tokenizer. "
            "Pass one from AutoTokenizer, or its folder."
        )
    return tokenizer


def each_text(texts: Iterable[str]) -> Iterator[str]:
    if isinstance(texts, str):  # it would be read letter by letter
        raise InputError(f"Expected a list of texts, not one string. Pass [{texts!r:.40}].")
    if isinstance(texts, Mapping) or getattr(texts, "ndim", 1) != 1:  # it would give its keys
        raise InputError(
            f"Expected a list of texts, not a {type(texts).__name__}. Pass the column of texts."
        )
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"Only strings can be scored, not {text!r:.60}.")
        yield text


def each_pair(pairs: Iterable[tuple[str, Any]], second: str) -> Iterator[tuple[str, Any]]:
    for pair in pairs:
        # Neither a string nor a dict matches, though both would unpack.
        match pair.tolist() if isinstance(pair, np.ndarray) else pair:
            case [str(context), rest]:
                yield context, rest
            case _:
                raise InputError(
                    f"Expected a list of (context, {second}) pairs, but found {pair!r:.60} in it."
                )


def each_chat(chats: Iterable[Any]) -> Iterator[Mapping[str, Any]]:
    for chat in chats:
        whole = chat if isinstance(chat, Mapping) else {"messages": chat}
        if not isinstance(whole.get("messages"), list | tuple):
            raise InputError(
                f"Expected a list of chats, each a list of messages, but found {chat!r:.60} in it."
            )
        yield whole
