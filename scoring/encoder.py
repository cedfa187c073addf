"""From documents to token sequences, with the tokens that count marked."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from pplflow.config.choices import Kind
from pplflow.scoring.chat import encode_chats
from pplflow.scoring.endings import encode_endings
from pplflow.scoring.protocols import Protocol
from pplflow.scoring.sequences import Encoded, TokenSequence
from pplflow.scoring.tokenizing import TextTokenizer, digest, load_tokenizer
from pplflow.scoring.windows import scores_every_token, target_mask

__all__ = ["Encoder", "load_tokenizer"]

# Raise this when a change here would give a stored document other tokens or counts.
_RULES_VERSION = 1


class Encoder:
    """Applies a protocol's tokenizing rules. With `start_token=False` a text gets none."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, protocol: Protocol, *, start_token: bool = True
    ) -> None:
        self._tokenizer = TextTokenizer(tokenizer)
        self._protocol = protocol
        prefixes = {
            "start": self._tokenizer.start,
            "own-bos": self._tokenizer.own_bos,
            "own-specials": self._tokenizer.leading,
        }
        self._prefix = prefixes[protocol.framing] if start_token else ()
        self._suffix = self._tokenizer.trailing if protocol.framing == "own-specials" else ()
        self._prefix_repeats = bool(
            self._prefix and protocol.repeats_bos and self._tokenizer.own_bos
        )
        self._scores_all = bool(self._prefix) and scores_every_token(protocol)

    @property
    def tokenizer_fingerprint(self) -> str:
        return self._tokenizer.fingerprint

    def fingerprint(self, kind: Kind) -> str:
        """A hash of all that decides what `encode` returns for this kind of document."""
        protocol, original = self._protocol, self._tokenizer.original
        rules: list[object] = []
        if kind == "text":
            rules = [self._prefix, self._suffix, self._prefix_repeats, protocol.parses_specials]
            if not scores_every_token(protocol):
                rules += [protocol.span, protocol.stride, protocol.warmup, protocol.last_window]
        elif kind == "chat":
            named = {k: str(v) for k, v in original.special_tokens_map.items() if k != "pad_token"}
            rules = [original.chat_template, named]
        return digest([_RULES_VERSION, self.tokenizer_fingerprint, kind, rules])

    def vocabulary(self) -> list[bytes]:
        """Each id's raw bytes, which may be part of a character."""
        return self._tokenizer.pieces

    def encode(
        self, kind: Kind, texts: Sequence[str], endings: Sequence[Sequence[str]] = ()
    ) -> list[list[Encoded]]:
        """Per document one sequence, or one for each of its endings."""
        if kind == "chat":
            return [[chat] for chat in encode_chats(self._tokenizer, texts)]
        if kind != "text":
            return encode_endings(self._tokenizer, texts, endings)
        return [[each] for each in self._encode_texts(texts)]

    def _encode_texts(self, texts: Sequence[str]) -> Iterator[Encoded]:
        ids = self._tokenizer.ids(texts, parse_specials=self._protocol.parses_specials)
        sources = [text.encode() for text in texts]
        arrays = [np.fromiter(each, np.int32, len(each)) for each in ids]
        prefix, suffix = self._prefix, np.array(self._suffix, dtype=np.int32)
        for i, altered in enumerate(self._tokenizer.alters(sources, arrays)):
            tokens = np.append(arrays[i], suffix) if self._suffix else arrays[i]
            scored = target_mask(len(prefix) + len(tokens), self._protocol)[len(prefix) :]
            if self._scores_all:
                size, words = len(sources[i]), len(texts[i].split())
            else:
                size, words = self._scored_size(sources[i], ids[i], scored[: len(ids[i])])
            sequence = TokenSequence(prefix, tokens, scored, self._prefix_repeats)
            yield Encoded(sequence, size, words, altered)

    def _scored_size(
        self, source: bytes, ids: list[int], scored: NDArray[np.bool_]
    ) -> tuple[int, int]:
        """The bytes under the scored tokens, and the words that start there."""
        if not scored.any():
            return 0, 0
        boundaries = self._tokenizer.boundaries(
            source, ids, parse_specials=self._protocol.parses_specials
        )
        edges = np.flatnonzero(np.diff(scored, prepend=False, append=False))
        size = words = 0
        for start, end in boundaries[edges].reshape(-1, 2).tolist():
            size += end - start
            # With the character before it, so that the rest of a word is not taken for a new one.
            reach = max(start - 4, 0)
            words += _words(source[reach:end]) - _words(source[reach:start])
        return size, words


def _words(source: bytes) -> int:
    return len(source.decode(errors="replace").split())
