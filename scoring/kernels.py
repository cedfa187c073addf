"""The arithmetic of the tuned path, each step in the fastest form that its device has."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Activation = Literal["gelu", "gelu_tanh", "silu"]
Weights = tuple[Tensor, Tensor | None]  # outputs x inputs, and a bias

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
_ONEDNN_NAMES: dict[Activation | None, tuple[str, list[float], str]] = {
    None: ("none", [], ""),
    "gelu": ("gelu", [], "none"),
    "gelu_tanh": ("gelu", [], "tanh"),
    "silu": ("swish", [], ""),
}
# oneDNN takes a millisecond to prepare for each new shape, which small layers do not repay.
_LEAST_ONEDNN_CELLS = 2**16
_CACHED_CELLS = 2**18
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def prefers_onednn(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and _onednn_is_faster()


def suits_onednn(weight: Tensor) -> bool:
    # On a weight with gaps between its rows, it is hundreds of times slower.
    dense = weight.is_contiguous() or weight.T.is_contiguous()
    return dense and weight.numel() >= _LEAST_ONEDNN_CELLS and prefers_onednn(weight)


def linear(hidden: Tensor, weights: Weights, activation: Activation | None = None) -> Tensor:
    if suits_onednn(weights[0]) and hidden.numel():
        return _onednn_linear(hidden, weights, activation)
    result = functional.linear(hidden, *weights)
    if activation == "gelu_tanh" and result.is_cpu and result.dtype == torch.float32:
        return _tanh_gelu_in_place(result)
    if activation == "silu":
        return functional.silu(result, inplace=True)
    return result if activation is None else ACTIVATIONS[activation](result)


def linear_in_float32(hidden: Tensor, weights: Weights) -> Tensor:
    """Logits rounded to 16 bits would be off by up to 0.25 where they are near 100."""
    weight, bias = weights
    if hidden.is_cuda and weight.dtype != torch.float32:
        result = torch.mm(hidden.to(weight.dtype), weight.T, out_dtype=torch.float32)
        return result if bias is None else result.add_(bias)
    return linear(hidden.float(), (weight.float(), None if bias is None else bias.float()))


def attention_by_onednn(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """Of 1 x heads x rows x width, already scaled. Heads that share keys make one tall product."""
    groups = query.reshape(key.shape[1], -1, query.shape[-1])
    mixed = []
    for q, k, v in zip(groups, key[0], value[0], strict=True):
        logits = _onednn_linear(q, (k.contiguous(), None))
        logits.view(-1, *bias.shape).add_(bias)
        mixed.append(_onednn_linear(torch.softmax(logits, 1, out=logits), (v.contiguous().T, None)))
    return torch.stack(mixed).view(*query.shape[:3], -1)


def log_sum_exp(logits: Tensor) -> Tensor:
    """Of each row. Overwrites `logits`."""
    # log_softmax is one kernel, where logsumexp is a chain of five.
    first = logits[:, 0].clone()
    return first.sub_(torch.log_softmax(logits, 1, out=logits)[:, 0])


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if not hidden.is_cpu or hidden.dtype != torch.float32:
        return functional.rms_norm(hidden, weight.shape, weight, epsilon)
    mean_square = hidden.norm(dim=-1, keepdim=True).square_().div_(len(weight))
    return torch.mul(hidden, mean_square.add_(epsilon).rsqrt_()).mul_(weight)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding of x, batch x heads x rows x width, by angles of batch x rows x width."""
    half = x.shape[-1] // 2
    rotated = x * cos[:, None]
    rotated[..., :half].addcmul_(x[..., half:], sin[:, None, :, :half], value=-1)
    rotated[..., half:].addcmul_(x[..., :half], sin[:, None, :, half:])
    return rotated.to(x.dtype)


def _onednn_linear(
    hidden: Tensor, weights: Weights, activation: Activation | None = None
) -> Tensor:
    weight, bias = weights
    result: Tensor = torch.ops.mkldnn._linear_pointwise(
        hidden, weight, None if bias is None else bias.contiguous(), *_ONEDNN_NAMES[activation]
    )
    return result


def _tanh_gelu_in_place(hidden: Tensor) -> Tensor:
    """The CPU's own kernel has a slow tanh. This is the same, in pieces that stay in its cache."""
    slope = hidden.new_tensor(_GELU_LINEAR)
    for x in hidden.view(-1).split(_CACHED_CELLS):
        x.mul_(torch.addcmul(slope, x, x, value=_GELU_CUBIC).mul_(x).sigmoid_())
    return hidden


@cache
def _onednn_is_faster() -> bool:
    """torch multiplies with MKL, which keeps its best kernels for Intel. Only AMD has SSE4a."""
    libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(libraries and torch.cpu.get_capabilities().get("sse4a"))
