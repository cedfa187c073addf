"""The two ways to run a batch through a model: as it ships, and packed."""

from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PreTrainedConfig, PreTrainedModel

from pplflow.scoring.attention import packed_attention
from pplflow.scoring.batches import Batch, send
from pplflow.scoring.fusing import Override, only_at
from pplflow.scoring.head import Head
from pplflow.scoring.overrides import attention_named, overridden

_ROWS_IN_FLOAT32 = 128

Scores = tuple[Tensor, Tensor | None]  # per target: its loss, and whether it was the likeliest


@dataclass(frozen=True, slots=True)
class PlainPass:
    """One window at a time, through the model's own layers."""

    model: PreTrainedModel
    head: Head | None = None  # without one, the model's own logits are used

    def logits(self, batch: Batch) -> Tensor:
        config = text_config(self.model)
        with ExitStack() as stack:
            if getattr(config, "attn_logit_softcapping", None):
                # Depending on the version, sdpa refuses a soft cap or silently leaves it out.
                stack.enter_context(attention_named(config, "eager"))
            return _call(self.model, send(batch.ids, self.model.device))

    def scores(self, batch: Batch, temperature: float = 1.0, greedy: bool = False) -> Scores:
        if self.head is None:
            scores = from_logits(self.logits(batch)[0], batch, temperature, greedy)
        else:
            hidden = self.head.inputs(lambda: self.logits(batch))
            scores = _streamed(self.head, hidden, batch, temperature, greedy)
        if outgrows_dynamic_rope(self.model, len(batch.ids)):
            # Its frequencies stay stretched for the longest text so far, until a short one comes.
            _call(self.model, send(batch.ids[:1], self.model.device))
        return scores


@dataclass(frozen=True, slots=True)
class TunedPass:
    """Many windows at once, with fused steps and a streamed output layer."""

    model: PreTrainedModel
    head: Head
    stand_ins: list[Override]

    def scores(self, batch: Batch, temperature: float = 1.0, greedy: bool = False) -> Scores:
        config, device = text_config(self.model), self.model.device
        ids, positions = send(batch.ids, device), send(batch.positions, device)[None]
        with ExitStack() as stack:
            for override in self.stand_ins:
                stack.enter_context(overridden(*override))
            # What the last layer's MLP makes of a row that is not scored is never read.
            mlp = getattr(layers(self.model)[-1], "mlp", None)
            if mlp is not None and len(batch.scored) < len(batch.ids):
                narrowed = only_at(send(batch.scored, device), mlp.forward)
                stack.enter_context(overridden(mlp, "forward", narrowed))
            stack.enter_context(packed_attention(config, batch))
            # Given no mask, transformers would search the positions for sequences of its own.
            mask = torch.ones_like(positions)
            hidden = self.head.inputs(
                lambda: _call(self.model, ids, position_ids=positions, attention_mask=mask)
            )
        return _streamed(self.head, hidden, batch, temperature, greedy)


def from_logits(logits: Tensor, batch: Batch, temperature: float, greedy: bool) -> Scores:
    rows, targets = (send(x, logits.device) for x in (batch.scored[batch.sources], batch.targets))
    pieces = zip(rows.split(_ROWS_IN_FLOAT32), targets.split(_ROWS_IN_FLOAT32), strict=True)
    nll = [cross_entropy(logits[r].float() / temperature, t, reduction="none") for r, t in pieces]
    return torch.cat(nll), logits.argmax(1)[rows] == targets if greedy else None


def text_config(model: PreTrainedModel) -> PreTrainedConfig:
    """The language model's own config object, since that is the one its layers read."""
    nested = getattr(model.config, "text_config", None)
    return nested if isinstance(nested, PreTrainedConfig) else model.config


def layers(model: PreTrainedModel) -> list[torch.nn.Module]:
    """The decoder's layers, or nothing if they are not kept in the usual way."""
    depth = getattr(text_config(model), "num_hidden_layers", None)
    modules = chain(model.get_decoder().modules(), model.modules())
    lists = (module for module in modules if isinstance(module, torch.nn.ModuleList))
    return list(next((each for each in lists if len(each) == depth), []))


def rope_settings(model: PreTrainedModel) -> list[dict[str, Any]]:
    """One entry, or one per type of layer."""
    settings = getattr(text_config(model), "rope_parameters", None) or {}
    return [entry for entry in settings.values() if isinstance(entry, dict)] or [settings]


def outgrows_dynamic_rope(model: PreTrainedModel, window: int) -> bool:
    dynamic = any("dynamic" in entry.get("rope_type", "") for entry in rope_settings(model))
    return dynamic and window > text_config(model).max_position_embeddings


def _call(model: PreTrainedModel, ids: Tensor, **inputs: Tensor) -> Tensor:
    config = text_config(model)
    # Training often leaves these set otherwise. The routers' loss needs every row of every layer.
    with overridden(config, "return_dict", True), overridden(config, "output_router_logits", False):
        output = model(input_ids=ids[None], use_cache=False, return_dict=True, **inputs)
    logits: Tensor = output.logits
    return logits


def _streamed(head: Head, hidden: Tensor, batch: Batch, temperature: float, greedy: bool) -> Scores:
    scored, sources, targets = (
        send(x, hidden.device) for x in (batch.scored, batch.sources, batch.targets)
    )
    return head.losses(hidden[scored], sources, targets, temperature, greedy)
