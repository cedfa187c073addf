"""A tokenizer, reduced to what scoring asks of it."""

import hashlib
import json
from collections.abc import Sequence
from functools import cache, cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from pplflow.config.errors import InputError
from pplflow.scoring.loading import first_line, silenced
from pplflow.scoring.seams import ids_in_parts
from pplflow.scoring.sequences import TokenIds
from pplflow.scoring.sources import Source, tokenizer_folder
from pplflow.scoring.vocabulary import token_bytes

_PROBE = "The 12 naïve cafés,\n\n  Привет 世界 🙂"
_LONG_TEXT = 1 << 18  # characters


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    tokenizer_folder(Source(folder))
    try:
        with silenced():
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trust_remote_code, local_files_only=True
            )
    except Exception as error:  # the tokenizers library raises plain Exception
        if "trust_remote_code" in str(error):
            raise InputError(
                f"The tokenizer in {folder} runs its own code. "
                "If you trust it, pass --trust-remote-code."
            ) from None
        raise InputError(
            f"Cannot load the tokenizer in {folder} ({first_line(error)}). "
            "Name another with --tokenizer."
        ) from None
    # Without its vocabulary file, transformers builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(
            f"The tokenizer in {folder} has no vocabulary. Name another with --tokenizer."
        )
    return tokenizer


def digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).hexdigest()


class TextTokenizer:
    """Turns text into ids with no padding, truncation or added tokens, and ids back into places."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.original = tokenizer
        # Only copies are used: a lent tokenizer keeps its settings, and threads share no switch.
        definition = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else None
        self._backend = cache(partial(_backend, definition))
        self.pieces = token_bytes(tokenizer)
        self._piece_sizes = np.fromiter(map(len, self.pieces), np.int64)
        starts = np.concatenate(([0], self._piece_sizes.cumsum()))
        self._spellings = _arrow(pa.large_binary(), len(self.pieces), starts, b"".join(self.pieces))
        self.eos: int | None = tokenizer.eos_token_id
        self.bos: int | None = tokenizer.bos_token_id
        self.start = tuple(token for token in (self.bos, self.eos) if token is not None)[:1]
        self.leading, self.trailing = self._added_by_itself()
        self.own_bos = self.start if self.bos in self.leading else ()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the loaded tokenizer's behaviour, whatever files it came from."""
        rules: Any
        if backend := self._backend(False):
            rules = json.loads(backend.to_str())
            # These show only in `leading`, `trailing` and `pieces`.
            del rules["post_processor"], rules["decoder"]
        else:
            merges = list(getattr(self.original, "bpe_ranks", ()))
            probe = self.ids([_PROBE], parse_specials=False)
            rules = [type(self.original).__name__, repr(merges), probe]
        pieces = [piece.hex() for piece in self.pieces]
        return digest([rules, pieces, self.bos, self.eos, self.leading, self.trailing])

    def ids(self, texts: Sequence[str], *, parse_specials: bool) -> list[list[int]]:
        if (backend := self._backend(parse_specials)) is None:
            return [
                self.original.encode(
                    text,
                    add_special_tokens=False,
                    split_special_tokens=not parse_specials,
                    verbose=False,
                )
                for text in texts
            ]
        tokenize = partial(_tokenize, backend)
        short = iter(tokenize([text for text in texts if len(text) < _LONG_TEXT]))
        return [
            next(short) if len(text) < _LONG_TEXT else ids_in_parts(text, tokenize)
            for text in texts
        ]

    def spell(self, ids: Sequence[int]) -> bytes:
        return self._spell_each([np.array(ids, dtype=np.int32)])[0]

    def alters(self, sources: Sequence[bytes], ids: Sequence[TokenIds]) -> list[bool]:
        """Per source: whether its ids stand for anything else, apart from a space put in front."""
        return [
            spelled != source
            and spelled != b" " + source
            # The pieces of a tokenizer written in Python are a guess, so ask it.
            and (self.original.is_fast or self.original.decode(each.tolist()) != source.decode())
            for source, each, spelled in zip(sources, ids, self._spell_each(ids), strict=True)
        ]

    def boundaries(
        self, source: bytes, ids: list[int], *, parse_specials: bool
    ) -> NDArray[np.int64]:
        """Token i stands for `source[boundaries[i] : boundaries[i + 1]]`."""
        ends: NDArray[np.int64]
        spelled = self.spell(ids)
        if spelled in (source, b" " + source):
            ends = np.cumsum(self._piece_sizes[ids]) - (len(spelled) - len(source))
        elif backend := self._backend(parse_specials):
            offsets = backend.encode(source.decode(), add_special_tokens=False).offsets
            is_first_byte = np.frombuffer(source, dtype=np.uint8) & 0xC0 != 0x80
            characters = np.append(np.flatnonzero(is_first_byte), len(source))
            ends = np.maximum.accumulate(characters[[end for _, end in offsets]])
        else:
            raise InputError(
                f"{type(self.original).__name__} cannot tell which text each token stands for, "
                "which is needed to score part of a text. Give a tokenizer.json with --tokenizer."
            )
        ends[-1:] = len(source)
        return np.concatenate(([0], ends))

    def _spell_each(self, ids: Sequence[TokenIds]) -> list[bytes]:
        flat = np.concatenate([np.empty(0, np.int32), *ids], dtype=np.int32)
        _, offsets, data = self._spellings.take(_arrow(pa.int32(), len(flat), flat)).buffers()
        cuts = np.frombuffer(offsets, np.int64)[np.cumsum([0, *map(len, ids)])]
        spelled = data.to_pybytes()
        return [spelled[start:end] for start, end in pairwise(cuts.tolist())]

    def _added_by_itself(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The special tokens that the tokenizer puts before and after a text."""
        (bare,) = self.ids([_PROBE], parse_specials=False)
        backend = self._backend(False)
        framed = backend.encode(_PROBE).ids if backend else self.original.encode(_PROBE)
        at = next(at for at in range(len(framed) + 1) if framed[at : at + len(bare)] == bare)
        return tuple(framed[:at]), tuple(framed[at + len(bare) :])


def _arrow(kind: pa.DataType, length: int, *buffers: object) -> pa.Array:
    """From buffers, since `pa.array` would import pandas."""
    return pa.Array.from_buffers(kind, length, [None, *map(pa.py_buffer, buffers)])


def _tokenize(backend: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    try:
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
    except TypeError:
        raise InputError(
            "A text is not valid Unicode: it holds a lone surrogate. Decode it again as UTF-8."
        ) from None
    return [encoding.ids for encoding in encodings]


def _backend(definition: str | None, parse_specials: bool) -> Tokenizer | None:
    """None for a tokenizer that is written in Python."""
    if definition is None:
        return None
    backend = Tokenizer.from_str(definition)
    backend.encode_special_tokens = not parse_specials
    backend.no_padding()
    backend.no_truncation()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return backend
