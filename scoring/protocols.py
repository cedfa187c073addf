"""Protocols: named sets of parameters for the encoder and the window planner."""

from dataclasses import dataclass
from typing import Literal, get_args

from pplflow.config.choices import ProtocolName
from pplflow.config.errors import InputError

LARGEST_DEFAULT_WINDOW = 2048


@dataclass(frozen=True, slots=True)
class Protocol:
    """How text is cut into windows, and which tokens are scored."""

    name: ProtocolName
    window: int
    stride: int
    span: int  # tokens in a full window, with the last one, which is only a target
    warmup: int = 1  # tokens at the head of a window that are only context
    last_window: Literal["short", "reaches-back", "dropped"] = "short"
    # What is put around a text: a start token always, BOS only if the tokenizer adds it, or
    # all that the tokenizer adds.
    framing: Literal["start", "own-bos", "own-specials"] = "start"
    repeats_bos: bool = False  # a BOS that the tokenizer adds opens every window
    parses_specials: bool = True  # a literal such as <|endoftext|> becomes that token


def joins_corpus(name: ProtocolName) -> bool:
    """Whether a corpus is scored as one text, its documents joined by a blank line."""
    return name in ("transformers", "llama.cpp")


def resolve_protocol(
    name: ProtocolName, *, limit: int | None, window: int | None = None, stride: int | None = None
) -> Protocol:
    """Fill in the defaults for a model that reads at most `limit` tokens, and check the rest."""
    if name not in get_args(ProtocolName):
        known = ", ".join(get_args(ProtocolName))
        raise InputError(f"There is no protocol {name!r}. Choose one of {known}.")
    if window is None:
        window = min(limit or LARGEST_DEFAULT_WINDOW, LARGEST_DEFAULT_WINDOW)
    if limit is not None and window > limit:
        raise InputError(
            f"The window of {window} is above the model's limit of {limit} tokens. "
            f"Choose a window of {limit} or less."
        )
    if stride is None:
        stride = max(window // 2, 1) if name == "sliding" else window
    protocol = _parameters(name, window, stride)
    if window < 1 or protocol.warmup >= protocol.span:
        raise InputError(f"A window of {window} scores nothing under {name}. Choose a larger one.")
    if stride < 1:
        raise InputError(f"A stride of {stride} never advances. Choose one from 1 to {window}.")
    if stride > window:
        raise InputError(
            f"The stride of {stride} is above the window of {window}, so text would be skipped. "
            f"Choose a stride of {window} or less."
        )
    if stride != window and name in ("lm-eval", "llama.cpp"):
        raise InputError(
            f"The {name} protocol moves by a whole window, not by a stride of {stride}. "
            "Leave the stride out, or choose the sliding protocol."
        )
    return protocol


def _parameters(name: ProtocolName, window: int, stride: int) -> Protocol:
    match name:
        case "sliding":
            return Protocol(
                name, window, stride, span=window + 1, repeats_bos=True, parses_specials=False
            )
        case "lm-eval":
            return Protocol(name, window, stride, span=window + 1, last_window="reaches-back")
        case "transformers":
            return Protocol(name, window, stride, span=window, framing="own-specials")
        case "llama.cpp":
            return Protocol(
                name,
                window,
                stride,
                span=window,
                warmup=window // 2 + 1,
                last_window="dropped",
                framing="own-bos",
                repeats_bos=True,
            )
