"""Choose the fastest pass that gives the model's own losses, by trying it on two short windows.

How close is close enough depends on the model: some round a thousand times worse than others. So
the probe measures that too, by nudging the embeddings in their last bit.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from pplflow.config.errors import InputError
from pplflow.scoring.batches import Batch, alone, pack
from pplflow.scoring.fusing import find_stand_ins
from pplflow.scoring.head import Head, find_head
from pplflow.scoring.loading import first_line
from pplflow.scoring.overrides import UnsupportedError
from pplflow.scoring.passes import (
    PlainPass,
    TunedPass,
    from_logits,
    outgrows_dynamic_rope,
    text_config,
)
from pplflow.scoring.sequences import Window

_LENGTH = 24
_NOISE_MULTIPLE = 4
_ALWAYS_CLOSE = 2e-5  # mean absolute difference, in nats


def choose_pass(
    model: PreTrainedModel, window: int, vocabulary: int, *, plain: bool
) -> tuple[PlainPass | TunedPass, str | None]:
    """The pass to use, and why not the tuned one. Refuses a model that is not causal."""
    windows = _two_windows(min(max(window, 4), _LENGTH), vocabulary)
    batches = [alone(each) for each in windows]
    own = PlainPass(model)
    logits = [_own_logits(own, batch) for batch in batches]
    nudged = _nudged_logits(own, batches[0])
    shared = len(nudged) // 2
    if _distance(logits[0][:shared], logits[1][:shared]) > _tolerance(logits[0], nudged):
        raise InputError(
            f"{type(model).__name__} is not causal: changing a later token moves its earlier "
            "predictions, so it has no perplexity. Use a decoder-only language model."
        )

    def losses(logits: Tensor, batch: Batch) -> Tensor:
        return from_logits(logits, batch, 1.0, greedy=False)[0]

    expected = torch.cat([losses(*pair) for pair in zip(logits, batches, strict=True)])
    first = expected[: len(windows[0].targets)]
    # The streamed output layer skips the rounding of the logits themselves.
    rounding = torch.finfo(model.dtype).eps * float(logits[0].abs().median()) / 2
    tolerance = _tolerance(first, losses(nudged, batches[0])) + rounding
    try:
        head = _find_head(own, batches[0])
        if not plain:
            try:
                tuned = _tuned_pass(model, window, head)
                packed = next(pack(windows, range(2), 2 * _LENGTH))
                _require_close(tuned.scores(packed)[0], expected, tolerance)
                return tuned, None
            except Exception as error:  # whatever the model makes of being packed
                reason = _explain(error)
        streamed = replace(own, head=head)
        _require_close(streamed.scores(batches[0])[0], first, tolerance)
        return streamed, None if plain else reason
    except Exception as error:
        return own, None if plain else _explain(error)


def _two_windows(length: int, vocabulary: int) -> list[Window]:
    """They share their first half, and each leaves its first position unscored."""
    rng = np.random.default_rng(0)
    first, second, targets = rng.integers(vocabulary, size=(3, length), dtype=np.int32)
    half = length // 2
    second[:half] = first[:half]
    second[half] = (first[half] + 1) % vocabulary
    positions = np.arange(1, length, dtype=np.int32)
    return [Window(inputs, positions, targets[1:]) for inputs in (first, second)]


def _own_logits(own: PlainPass, batch: Batch) -> Tensor:
    name = type(own.model).__name__
    try:
        logits = own.logits(batch)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise InputError(f"{name} cannot run on token ids alone: {first_line(error)}") from error
    if logits.ndim != 3 or logits.shape[:2] != (1, len(batch.ids)):
        raise InputError(f"{name} does not give one row of logits per token, so cannot be scored.")
    return logits[0].float()


def _nudged_logits(own: PlainPass, batch: Batch) -> Tensor:
    def nudge(_module: Any, _inputs: Any, embedded: Tensor) -> Tensor:
        signs = torch.randn(embedded.shape, generator=torch.Generator().manual_seed(0)).sign()
        return embedded + embedded * signs.to(embedded) * torch.finfo(embedded.dtype).eps

    with own.model.get_input_embeddings().register_forward_hook(nudge):
        return _own_logits(own, batch)


def _distance(first: Tensor, second: Tensor) -> float:
    # Equal infinities, such as those of banned tokens, are no distance apart.
    return float(torch.where(first == second, 0, first - second).abs().mean())


def _tolerance(values: Tensor, nudged: Tensor) -> float:
    return _NOISE_MULTIPLE * _distance(values, nudged) + _ALWAYS_CLOSE


def _require_close(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    if not expected.isfinite().all():
        raise UnsupportedError("its own losses are not finite")
    distance = _distance(actual.to(expected.device), expected)
    if not distance <= tolerance:
        raise UnsupportedError(
            f"a trial was {distance:.1e} off its own losses, and rounding explains {tolerance:.1e}"
        )


def _find_head(own: PlainPass, batch: Batch) -> Head:
    return find_head(own.model.get_output_embeddings(), lambda: own.logits(batch))


def _tuned_pass(model: PreTrainedModel, window: int, head: Head) -> TunedPass:
    """Rule out what a short trial could miss, because it shows only in long texts or faintly."""
    config = text_config(model)
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise UnsupportedError(f"it has layers of type {', '.join(sorted(others))}")
    if any(isinstance(module, torch.nn.Conv1d) for module in model.get_decoder().modules()):
        raise UnsupportedError("it mixes neighbouring tokens by convolution")
    if getattr(config, "attn_temperature_tuning", False):
        raise UnsupportedError("it scales attention by a token's place in the batch")
    if outgrows_dynamic_rope(model, window):
        raise UnsupportedError("its dynamic RoPE depends on the length of each window")
    return TunedPass(model, head, find_stand_ins(model))


def _explain(error: Exception) -> str:
    if isinstance(error, UnsupportedError):
        return str(error)
    return f"a trial failed with {type(error).__name__}: {first_line(error)}"
