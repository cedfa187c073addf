"""Faster stand-ins for the element-wise steps that transformers spells out as long chains.

A step is recognised by what it computes on random numbers, never by the model's name.
"""

import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

Override = tuple[object, str, object]  # owner, attribute, value

_CACHED_CELLS = 2**18
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def find_stand_ins(model: Module) -> list[Override]:
    overrides: list[Override] = []
    verdicts: dict[tuple[type, str], bool] = {}
    for module in model.modules():
        if "forward" in vars(module):  # someone has wrapped it, as accelerate does
            continue
        for stand_in in _candidates(module):
            kind = (type(module), module.extra_repr())
            if kind not in verdicts:
                verdicts[kind] = _same_module(module, stand_in)
            if verdicts[kind]:
                overrides.append((module, "forward", stand_in))
    for source in {sys.modules.get(type(module).__module__) for module in model.modules()}:
        rotate = getattr(source, "apply_rotary_pos_emb", None)
        if rotate is not None and _same_rotation(rotate):
            overrides.append((source, "apply_rotary_pos_emb", partial(_rotate_both, rotate)))
    return overrides


def only_at(rows: Tensor, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Run a step that treats each row alone on `rows` only, and leave zeros elsewhere."""

    def narrowed(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or hidden.ndim != 3:
            return forward(hidden, *args, **kwargs)
        here = rows.to(hidden.device)
        result = forward(hidden[:, here])
        first, *rest = result if isinstance(result, tuple) else (result,)  # with a router's scores
        spread = first.new_zeros(hidden.shape).index_copy_(1, here.to(first.device), first)
        return (spread, *rest) if isinstance(result, tuple) else spread

    return narrowed


def _candidates(module: Module) -> Iterator[Callable[[Tensor], Tensor]]:
    name = type(module).__name__
    if "GELU" in name and not any(module.parameters()):
        yield _tanh_gelu
    elif name.endswith("RMSNorm") and {"variance_epsilon", "weight"} <= set(dir(module)):
        yield partial(_rms_norm, module)


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _same_module(module: Module, stand_in: Callable[[Tensor], Tensor]) -> bool:
    weight = getattr(module, "weight", None)
    try:
        width = 64 if weight is None else len(weight)
        # Uneven, off centre and of two sizes, to show any grouping, centring, clip or epsilon.
        hidden = (_noise(1, 2, width) + 1) * torch.linspace(1, 10, width)
        hidden[0, 0] *= 1e-4
        if weight is not None:
            hidden = hidden.to(weight)
        tolerance = 8 * torch.finfo(hidden.dtype).eps
        return torch.allclose(module.forward(hidden), stand_in(hidden), tolerance, tolerance)
    except (TypeError, RuntimeError, AttributeError):
        return False


def _same_rotation(rotate: Callable[..., Any]) -> bool:
    arguments = (_noise(1, 2, 3, 8), _noise(1, 1, 3, 8), _noise(1, 3, 8), _noise(1, 3, 8).cos())
    try:
        pairs = zip(rotate(*arguments), _rotate_both(rotate, *arguments), strict=True)
        return all(torch.allclose(theirs, ours, atol=1e-5) for theirs, ours in pairs)
    except (TypeError, RuntimeError, ValueError, IndexError, AttributeError):
        return False


def _tanh_gelu(hidden: Tensor) -> Tensor:
    if hidden.device.type != "cpu" or hidden.dtype != torch.float32:
        return functional.gelu(hidden, approximate="tanh")
    # The CPU's fused kernel has a slow tanh. This is the same, in place and in cached pieces.
    hidden = hidden.contiguous()
    linear = hidden.new_tensor(_GELU_LINEAR)
    for x in hidden.view(-1).split(_CACHED_CELLS):
        x.mul_(torch.addcmul(linear, x, x, value=_GELU_CUBIC).mul_(x).sigmoid_())
    return hidden


def _rms_norm(module: Any, hidden: Tensor) -> Tensor:
    weight, epsilon = module.weight, module.variance_epsilon
    if hidden.device.type != "cpu" or hidden.dtype != torch.float32:
        return functional.rms_norm(hidden, weight.shape, weight, epsilon)
    mean_square = hidden.norm(dim=-1, keepdim=True).square_().div_(len(weight))
    return torch.mul(hidden, mean_square.add_(epsilon).rsqrt_()).mul_(weight)


def _rotate_both(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # The function is shared by all models of this architecture, also by one in training.
    if kwargs or len(args) != 4 or torch.is_grad_enabled():
        return original(*args, **kwargs)
    query, key, cos, sin = args
    if cos.ndim != 3 or cos.shape[-1] != query.shape[-1]:
        return original(*args)
    return tuple(_rotate(x, cos[:, None], sin[:, None]) for x in (query, key))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    rotated = x * cos
    rotated[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-1)
    rotated[..., half:].addcmul_(x[..., :half], sin[..., half:])
    return rotated.to(x.dtype)
