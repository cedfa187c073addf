"""Attention over a packed batch, in which each token sees only its own window's earlier tokens.

Transformers calls two functions registered here. The first stands in for its mask builder: it
reads off the rule that the model asks for, and returns a `Visibility` in place of a mask. The
model hands that to the second, in whichever layers the rule holds.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from pplflow.scoring.batches import Batch, Indices, send
from pplflow.scoring.kernels import attention_by_onednn, prefers_onednn
from pplflow.scoring.overrides import UnsupportedError, attention_named

_NAME = "pplflow"
# Arguments that do not change the result. The span comes from the mask, as it does in eager.
_IGNORED = {"dropout", "position_ids", "cache_position", "sliding_window", "logits_to_keep"}
_MOST_KEPT_MASK_CELLS = 2**25
_CPU_BLOCK_ROWS = 64
_ONEDNN_BLOCK_ROWS = 256
_GPU_BLOCK_ROWS = 1024
# Below these window lengths oneDNN's tall blocks are mostly hidden, and above them too large.
_ONEDNN_WINDOWS = range(768, 4097)


@dataclass(frozen=True, slots=True)
class _Block:
    """Some consecutive queries, with the keys that any of them can see."""

    queries: slice
    keys: slice | Tensor
    bias: Tensor  # queries x keys: 0 where visible, else -inf


@dataclass(frozen=True, slots=True)
class _Ragged:
    """The batch as flash attention takes it: each window's new rows, against all its rows."""

    query_starts: Tensor
    key_starts: Tensor
    keys: slice | Tensor
    longest: int


@dataclass
class Packing:
    """What the layers share during one forward pass."""

    batch: Batch
    layers_seen: int = 0
    _blocks: dict[object, list[_Block]] = field(default_factory=dict)
    _ragged: dict[torch.device, _Ragged] = field(default_factory=dict)

    def blocks(self, span: int | None, height: int, query: Tensor) -> Iterable[_Block]:
        blocks = _cut_into_blocks(self.batch, span, height, query)
        if len(self.batch.ids) * self.batch.longest > _MOST_KEPT_MASK_CELLS:
            return blocks  # very long windows: each layer makes its masks, one at a time
        if (key := (span, height, query.device)) not in self._blocks:
            self._blocks[key] = list(blocks)
        return self._blocks[key]

    def ragged(self, device: torch.device) -> _Ragged:
        if device not in self._ragged:
            self._ragged[device] = _as_ragged(self.batch, device)
        return self._ragged[device]


@dataclass(frozen=True, slots=True)
class Visibility:
    span: int | None  # a token sees this many tokens, itself included; None for all


_packing: ContextVar[Packing] = ContextVar("packing")


@contextmanager
def packed_attention(config: PreTrainedConfig, batch: Batch) -> Iterator[None]:
    """Within this block, a forward pass of the model reads its one row of inputs as `batch`."""
    packing = Packing(batch)
    token = _packing.set(packing)
    try:
        with attention_named(config, _NAME):
            yield
    finally:
        _packing.reset(token)
    if packing.layers_seen < getattr(config, "num_hidden_layers", 1):
        raise UnsupportedError("not every layer uses transformers' attention interface")


def _read_mask_rule(
    *, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> Visibility | None:
    """None, unless the mask is causal over the longest window, within a span if it has one."""
    length = _packing.get().batch.longest
    keys = torch.arange(length)[None]
    queries = torch.tensor([0, length // 3, length - 1])[:, None]
    span = length if local_size is None else min(local_size, length)
    zero = torch.tensor(0)
    asked = mask_function(zero, zero, queries, keys)
    if not torch.equal(asked, (keys <= queries) & (queries - keys < span)):
        return None  # not an error yet: some models build masks that no layer uses
    return Visibility(span if span < length else None)


def _attend(
    module: torch.nn.Module,
    query: Tensor,  # 1 x heads x rows x width
    key: Tensor,  # 1 x key heads x rows x width
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # per head: the logit of an attention sink
    **others: object,
) -> tuple[Tensor, None]:
    packing = _packing.get()
    packing.layers_seen += 1
    for name, setting in others.items():
        if name not in _IGNORED and setting is not None and not isinstance(setting, bool):
            raise UnsupportedError(f"its attention takes {name!r}")
    if not isinstance(attention_mask, Visibility):
        raise UnsupportedError("its attention mask is neither causal nor a sliding window")
    if not query.shape[2] == key.shape[2] == len(packing.batch.ids):
        raise UnsupportedError("its attention does not have one key and query per token")
    span = attention_mask.span
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    standard = softcap is None and s_aux is None
    if standard and _has_flash(query, value):
        return _flash(query, key, value, packing.ragged(query.device), span, scale), None

    if query.device.type != "cpu" or not standard:  # only the CPU kernel shares key heads well
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if packing.batch.longest > 8 * _CPU_BLOCK_ROWS:  # each key is read often enough to repay it
        key, value = key.contiguous(), value.contiguous()
    output = query.new_empty(1, query.shape[2], query.shape[1], value.shape[-1])
    height = _CPU_BLOCK_ROWS if query.is_cpu else _GPU_BLOCK_ROWS
    grouped, reach = key.shape[1] < query.shape[1], span or packing.batch.longest
    by_onednn = standard and grouped and reach in _ONEDNN_WINDOWS and prefers_onednn(query)
    for block in packing.blocks(span, _ONEDNN_BLOCK_ROWS if by_onednn else height, query):
        q, k, v = query[:, :, block.queries], _rows(key, block.keys), _rows(value, block.keys)
        if by_onednn:
            mixed = attention_by_onednn(q * scale, k, v, block.bias)
        elif standard:
            mixed = scaled_dot_product_attention(
                q, k, v, block.bias, scale=scale, enable_gqa=grouped
            )
        else:
            mixed = _weights(q @ k.mT * scale, block.bias, softcap, s_aux) @ v
        output[:, block.queries] = mixed.transpose(1, 2)
    return output, None


def _weights(logits: Tensor, bias: Tensor, softcap: float | None, sinks: Tensor | None) -> Tensor:
    if softcap is not None:
        logits = logits.div_(softcap).tanh_().mul_(softcap)
    logits = logits.add_(bias)
    if sinks is not None:
        logits = torch.cat([logits, sinks.view(1, -1, 1, 1).expand(*logits.shape[:3], 1)], -1)
    return logits.softmax(-1, dtype=torch.float32)[..., : bias.shape[1]].to(bias.dtype)


def _cut_into_blocks(
    batch: Batch, span: int | None, height: int, query: Tensor
) -> Iterator[_Block]:
    """Small blocks skip nearly all of the hidden half, which the CPU's causal kernel does not."""
    until, positions = (send(x, query.device) for x in (batch.until, batch.positions))
    rows = torch.arange(len(until), device=query.device)
    for start in range(0, len(rows), height):
        queries = slice(start, min(start + height, len(rows)))
        needed = batch.until[: queries.stop] > start
        if span is not None:
            needed &= batch.positions[: queries.stop] > batch.positions[queries].min() - span
        keys = _selector(np.flatnonzero(needed), query.device)
        visible = (rows[keys] <= rows[queries, None]) & (rows[queries, None] < until[keys])
        if span is not None:
            visible &= positions[queries, None] - positions[keys] < span
        yield _Block(queries, keys, torch.where(visible, 0.0, -torch.inf).to(query.dtype))


def _selector(rows: Indices, device: torch.device) -> slice | Tensor:
    """A slice where it will do, since that needs no copy."""
    if np.all(np.diff(rows) == 1):
        return slice(int(rows[0]), int(rows[-1]) + 1)
    return send(rows, device)


def _rows(states: Tensor, rows: slice | Tensor) -> Tensor:
    if isinstance(rows, slice):
        return states[:, :, rows]
    return states[0].transpose(0, 1).index_select(0, rows).transpose(0, 1)[None]


def _has_flash(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype in (torch.bfloat16, torch.float16)
        and width == value.shape[-1] <= 256
        and width % 8 == 0
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _as_ragged(batch: Batch, device: torch.device) -> _Ragged:
    ends = np.maximum.accumulate([0, *(path[-1] + 1 for path in batch.paths)])
    paths = [path for path, added in zip(batch.paths, np.diff(ends), strict=True) if added]
    lengths = [len(path) for path in paths]
    return _Ragged(
        query_starts=send(np.unique(ends).astype(np.int32), device),
        key_starts=send(np.cumsum([0, *lengths], dtype=np.int32), device),
        keys=_selector(np.concatenate(paths), device),
        longest=batch.longest,
    )


def _flash(
    query: Tensor, key: Tensor, value: Tensor, ragged: _Ragged, span: int | None, scale: float
) -> Tensor:
    # Its causal mask is aligned to the last key, so new rows see the whole shared prefix.
    output: Tensor = torch.ops.aten._flash_attention_forward(
        query[0].transpose(0, 1),
        _rows(key, ragged.keys)[0].transpose(0, 1),
        _rows(value, ragged.keys)[0].transpose(0, 1),
        ragged.query_starts,
        ragged.key_starts,
        ragged.longest,
        ragged.longest,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=-1 if span is None else span - 1,
        window_size_right=0,
    )[0]
    return output[None]


AttentionMaskInterface.register(_NAME, _read_mask_rule)
AttentionInterface.register(_NAME, _attend)
