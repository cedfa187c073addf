"""The raw bytes that each token id stands for."""

import json
import re
from typing import Any

from transformers import PreTrainedTokenizerBase

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies write printable bytes as themselves and the rest from U+0100 upwards.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_SHIFTED = dict(enumerate((byte for byte in range(0x100) if byte not in _PRINTABLE), start=0x100))


def token_bytes(tokenizer: PreTrainedTokenizerBase) -> list[bytes]:
    """Per id, its bytes. These may be part of a character. An unused id has none."""
    ids = tokenizer.get_vocab()
    decoders = _decoder_types(tokenizer)
    pieces = [b""] * (max(ids.values()) + 1)
    for token, index in ids.items():
        if "ByteLevel" in decoders:
            pieces[index] = _from_byte_level(token)
        elif byte := _BYTE_TOKEN.fullmatch(token):
            pieces[index] = bytes.fromhex(byte[1])
        else:
            pieces[index] = _as_decoded(tokenizer, token, decoders)
    for index, added in tokenizer.added_tokens_decoder.items():
        # Added tokens match the text as they are written, but SentencePiece still reads a mark.
        pieces[index] = added.content.encode() if added.special else _added(added.content, decoders)
    return pieces


def _decoder_types(tokenizer: PreTrainedTokenizerBase) -> set[str]:
    decoder: Any = tokenizer.backend_tokenizer.decoder if tokenizer.is_fast else None
    if decoder is None:
        return set()
    state = json.loads(decoder.__getstate__())
    return {step["type"] for step in state.get("decoders", [state])}


def _from_byte_level(token: str) -> bytes:
    try:
        return token.translate(_SHIFTED).encode("latin-1")
    except UnicodeEncodeError:
        return token.encode()


def _added(content: str, decoders: set[str]) -> bytes:
    return (content if "ByteLevel" in decoders else content.replace("▁", " ")).encode()


def _as_decoded(tokenizer: PreTrainedTokenizerBase, token: str, decoders: set[str]) -> bytes:
    if decoders & {"Metaspace", "Replace"}:
        return token.replace("▁", " ").encode()
    # Decoders trim the start of a text, so ask what the token adds after another one.
    return tokenizer.convert_tokens_to_string(["a", token]).removeprefix("a").encode()
