"""Choose the fastest pass that gives the model's own losses, by trying it on two short windows.

How close is close enough depends on the model: some round a thousand times worse than others. So
the probe measures that too, by nudging the embeddings in their last bit.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from pplflow.config.errors import InputError
from pplflow.scoring.attention import Visibility
from pplflow.scoring.batches import Batch, alone, pack, send
from pplflow.scoring.fusing import find_stand_ins
from pplflow.scoring.head import Head, find_head
from pplflow.scoring.loading import first_line
from pplflow.scoring.overrides import UnsupportedError
from pplflow.scoring.passes import (
    PlainPass,
    TunedPass,
    from_logits,
    layers,
    outgrows_dynamic_rope,
    text_config,
)
from pplflow.scoring.sequences import Window

_LENGTH = 24
_NOISE_MULTIPLE = 4
_ALWAYS_CLOSE = 2e-5  # mean absolute difference, in nats


@dataclass(frozen=True, slots=True)
class _Reference:
    """The model's own losses on the trial windows, and how far rounding can move them."""

    windows: list[Window]
    losses: list[Tensor]
    embedded: list[Tensor]  # what the first layer was given for the second window
    tolerance: float

    def require_match(self, candidate: PlainPass | TunedPass, count: int) -> None:
        """Run the first `count` windows as one batch."""
        expected = torch.cat(self.losses[:count])
        if not expected.isfinite().all():
            raise UnsupportedError("its own losses are not finite")
        (batch,) = pack(self.windows, range(count), count * _LENGTH)
        with _first_layer_inputs(candidate.model) as embedded:
            distance = _distance(candidate.scores(batch)[0].to(expected.device), expected)
        if not distance <= self.tolerance:
            raise UnsupportedError(
                f"a trial was {distance:.1e} off its own losses, "
                f"and rounding explains {self.tolerance:.1e}"
            )
        # In 16 bits, misplaced positions can hide in the losses' rounding, but not this early.
        if count == 2:
            ours, own = embedded[0], self.embedded[0]
            axis = ours.shape.index(len(batch.ids))
            ours = ours.index_select(axis, send(batch.paths[1], ours.device))
            rounding = max(torch.finfo(own.dtype).eps, 1e-5)  # OPT projects its embeddings
            if _distance(ours, own) > rounding * own.abs().mean():
                raise UnsupportedError("it counts positions in its own way")


def choose_pass(
    model: PreTrainedModel, window: int, vocabulary: int, *, plain: bool
) -> tuple[PlainPass | TunedPass, str | None]:
    """The pass to use, and why not the tuned one. Refuses a model that is not causal."""
    own = PlainPass(model)
    reference = _measure(own, _two_windows(min(max(window, 4), _LENGTH), vocabulary))
    reason = None
    # A model may answer a trial with any kind of exception.
    try:
        first = alone(reference.windows[0])
        head = find_head(model.get_output_embeddings(), lambda: own.logits(first))
    except Exception as error:
        return own, None if plain else _explain(error)
    if not plain:
        try:
            tuned = _tuned_pass(model, window, head)
            reference.require_match(tuned, 2)
            return tuned, None
        except Exception as error:
            reason = _explain(error)
    with suppress(Exception):
        reference.require_match(PlainPass(model, head), 1)
        return PlainPass(model, head), reason
    return own, reason


def _measure(own: PlainPass, windows: list[Window]) -> _Reference:
    batches = [alone(window) for window in windows]
    first = _own_logits(own, batches[0])
    with _first_layer_inputs(own.model) as embedded:
        second = _own_logits(own, batches[1])
    nudged = _nudged_logits(own, batches[0])
    shared = len(first) // 2
    if _distance(first[:shared], second[:shared]) > _tolerance(first, nudged):
        raise InputError(
            f"{type(own.model).__name__} is not causal: changing a later token moves its earlier "
            "predictions, so it has no perplexity. Use a decoder-only language model."
        )
    *losses, nudged_losses = (
        from_logits(logits, batch, 1.0, greedy=False)[0]
        for logits, batch in zip((first, second, nudged), (*batches, batches[0]), strict=True)
    )
    # The streamed output layer skips the rounding of the logits themselves.
    rounding = torch.finfo(own.model.dtype).eps * float(first[-1].abs().median()) / 2
    return _Reference(windows, losses, embedded, _tolerance(losses[0], nudged_losses) + rounding)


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
    except Exception as error:
        raise InputError(f"{name} failed on a short text: {first_line(error)}") from error
    if logits.ndim != 3 or logits.shape[:2] != (1, len(batch.ids)):
        raise InputError(f"{name} does not give one row of logits per token, so cannot be scored.")
    return logits[0].float()


def _nudged_logits(own: PlainPass, batch: Batch) -> Tensor:
    def nudge(_module: Any, _inputs: Any, embedded: Tensor) -> Tensor:
        signs = torch.randn(embedded.shape, generator=torch.Generator().manual_seed(0)).sign()
        return embedded + embedded * signs.to(embedded) * torch.finfo(embedded.dtype).eps

    with own.model.get_input_embeddings().register_forward_hook(nudge):
        return _own_logits(own, batch)


@contextmanager
def _first_layer_inputs(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    seen: list[Tensor] = []

    def record(_module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        seen.append(args[0] if args else next(iter(kwargs.values())))

    with ExitStack() as stack:
        for layer in layers(model)[:1]:
            stack.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        yield seen


def _distance(first: Tensor, second: Tensor) -> float:
    # Equal infinities, such as those of banned tokens, are no distance apart.
    return float(torch.where(first == second, 0, first - second).abs().mean())


def _tolerance(values: Tensor, nudged: Tensor) -> float:
    return _NOISE_MULTIPLE * _distance(values, nudged) + _ALWAYS_CLOSE


def _tuned_pass(model: PreTrainedModel, window: int, head: Head) -> TunedPass:
    """Rule out what a short trial could miss, because it shows only in long texts or faintly."""
    config = text_config(model)
    kinds = set(getattr(config, "layer_types", None) or ())
    if not layers(model):
        raise UnsupportedError("it has no single list of layers")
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
    if Visibility.__name__ in str(error):
        return "it does its own arithmetic on the attention mask"
    return f"a trial failed with {type(error).__name__}: {first_line(error)}"
