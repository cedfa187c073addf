"""Steps that cost a GPU several passes over memory in torch, each done in one."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_CELLS_PER_PROGRAM = 2048


def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, written over `gate`. Both are contiguous."""
    with torch.cuda.device_of(gate):
        programs = triton.cdiv(gate.numel(), _CELLS_PER_PROGRAM)
        _gated_silu[(programs,)](gate, up, gate.numel(), _CELLS_PER_PROGRAM)
    return gate


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is rows x heads x width, and the others rows x width. All are contiguous."""
    rows, heads, width = x.shape
    rotated = torch.empty_like(x)
    padded = triton.next_power_of_2(heads), triton.next_power_of_2(width // 2)
    with torch.cuda.device_of(x):
        _rotate[(rows,)](x, cos, sin, rotated, heads, width // 2, *padded)
    return rotated


def log_sum_exp(logits: Tensor) -> Tensor:
    """Of each row of a contiguous float32 matrix."""
    rows, columns = logits.shape
    result = logits.new_empty(rows)
    with torch.cuda.device_of(logits):
        _log_sum_exp[(rows,)](logits, result, columns, triton.next_power_of_2(columns), num_warps=8)
    return result


@triton.jit
def _gated_silu(gate, up, count, cells: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * cells + tl.arange(0, cells)
    x = tl.load(gate + at, at < count).to(tl.float32)
    tl.store(gate + at, x * tl.sigmoid(x) * tl.load(up + at, at < count), at < count)


@triton.jit
def _rotate(
    x,
    cos,
    sin,
    rotated,
    heads: tl.constexpr,
    half: tl.constexpr,
    padded_heads: tl.constexpr,
    padded_half: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    head, column = tl.arange(0, padded_heads)[:, None], tl.arange(0, padded_half)[None, :]
    angle, at = row * 2 * half + column, (row * heads + head) * 2 * half + column
    is_angle = column < half
    inside = is_angle & (head < heads)
    first = tl.load(x + at, inside).to(tl.float32)
    second = tl.load(x + at + half, inside).to(tl.float32)
    low = first * tl.load(cos + angle, is_angle) - second * tl.load(sin + angle, is_angle)
    angle += half
    high = second * tl.load(cos + angle, is_angle) + first * tl.load(sin + angle, is_angle)
    tl.store(rotated + at, low, inside)
    tl.store(rotated + at + half, high, inside)


@triton.jit
def _log_sum_exp(logits, result, columns, padded_columns: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, padded_columns)
    x = tl.load(logits + row * columns + column, column < columns, other=float("-inf"))
    peak = tl.max(x)
    tl.store(result + row, peak + tl.log(tl.sum(tl.exp(x - peak))))
