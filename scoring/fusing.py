"""Find the steps of a model that have a faster form in `kernels`.

A step is recognised by what it computes on random numbers, never by the model's name.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.pytorch_utils import Conv1D

from pplflow.scoring import kernels
from pplflow.scoring.overrides import overridden

Override = tuple[object, str, object]  # owner, attribute, value
Step = Callable[[Tensor], Tensor]

# What a module raises when it is given something other than it expects.
_MISMATCHES = (TypeError, RuntimeError, ValueError, IndexError, AttributeError)


def find_stand_ins(model: Module) -> list[Override]:
    overrides: list[Override] = []
    for module in model.modules():
        # If it has its own `forward`, someone has wrapped it, as accelerate does.
        if "forward" not in vars(module) and (stand_in := _stand_in(module)):
            overrides.append((module, "forward", stand_in))
    for source in {sys.modules.get(type(module).__module__) for module in model.modules()}:
        rotate = getattr(source, "apply_rotary_pos_emb", None)
        if rotate is not None and _same_rotation(rotate):
            overrides.append((source, "apply_rotary_pos_emb", partial(_rotate_both, rotate)))
    return overrides


def lay_out_weights(model: Module) -> None:
    """GPT-2's layers store a column for each output, and oneDNN reads rows faster."""
    for layer in model.modules():
        if isinstance(layer, Conv1D) and kernels.suits_onednn(weight := layer.weight.data):
            # Back into its own memory, since the allocator would not reuse that.
            rows = weight.T.clone(memory_format=torch.contiguous_format)
            layer.weight.data = weight.as_strided(rows.shape, rows.stride()).copy_(rows).T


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


def _stand_in(module: Module) -> Step | None:
    name = type(module).__name__
    if _is_linear(module):
        weights = _weights(module)
        is_faster = kernels.suits_onednn(weights[0])
        return partial(kernels.linear, weights=weights) if is_faster else None
    with suppress(*_MISMATCHES):
        if name.endswith("MLP"):
            return _fused_mlp(module)
        if name.endswith("RMSNorm"):
            return _fused_norm(module)
        if "GELU" in name and not any(module.parameters()):
            activation = _activation_in(module, lambda activation, x: activation(x))
            return activation and kernels.ACTIVATIONS[activation]
    return None


def _is_linear(module: Module) -> bool:
    """Not a subclass or a quantized weight, which may compute something else."""
    return type(module) in (torch.nn.Linear, Conv1D) and type(module.weight) is torch.nn.Parameter


def _weights(layer: Any) -> kernels.Weights:
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias


def _fused_mlp(mlp: Module) -> Step | None:
    """For down(activation(first(x))), and for down(activation(first(x)) * up(x))."""
    *inputs, down = (child for child in mlp.children() if any(True for _ in child.parameters()))
    _, *parts = mlp.modules()
    if len(inputs) > 2 or not (all(map(_is_linear, inputs)) and all(map(_is_bare, parts))):
        return None
    first, *up = (_weights(each) for each in inputs)
    # Each layer is replaced by an arbitrary function, so that only the wiring and activation show.
    steps: list[Step] = [lambda x: x.roll(8, -1), torch.neg][: len(inputs)]
    with ExitStack() as stack:
        for layer, step in zip([*inputs, down], [*steps, lambda x: x.roll(1, -1)], strict=True):
            stack.enter_context(overridden(layer, "forward", step))

        def wired(activation: Step, x: Tensor) -> Tensor:
            return (activation(x.roll(8, -1)) * (-x if up else 1)).roll(1, -1)

        activation = _activation_in(mlp, wired)
    if activation is None:
        return None

    def fused(hidden: Tensor) -> Tensor:
        inner = kernels.linear(hidden, first, activation)
        result: Tensor = down(inner.mul_(kernels.linear(hidden, up[0])) if up else inner)
        return result

    return fused


def _is_bare(layer: Module) -> bool:
    """Nothing is lost by not calling it, and a trial leaves no trace in it."""
    watched = layer._forward_hooks or layer._forward_pre_hooks
    return not ("forward" in vars(layer) or watched or layer._buffers)


def _activation_in(
    module: Module, wired: Callable[[Step, Tensor], Tensor]
) -> kernels.Activation | None:
    # From small to far beyond any clamp, and in float64, where the two GELUs are far apart.
    x = _noise(1, 2, 128).double() * torch.logspace(-2, 4, 8).repeat(16)
    own = module.forward(x.clone())
    matches = (name for name, f in kernels.ACTIVATIONS.items() if _same(own, wired(f, x), 1e-7))
    return next(matches, None)


def _fused_norm(norm: Any) -> Step | None:
    weight = norm.weight
    stand_in = partial(kernels.rms_norm, weight=weight, epsilon=norm.variance_epsilon)
    # Uneven, off centre and of two sizes, to show any grouping, centring, clip or epsilon.
    hidden = (_noise(1, 2, len(weight)) + 1) * torch.linspace(1, 10, len(weight))
    hidden[0, 0] *= 1e-4
    hidden = hidden.to(weight)
    tolerance = 8 * torch.finfo(hidden.dtype).eps
    return stand_in if _same(norm.forward(hidden), stand_in(hidden), tolerance) else None


def _same_rotation(rotate: Callable[..., Any]) -> bool:
    arguments = (_noise(1, 2, 3, 8), _noise(1, 1, 3, 8), _noise(1, 3, 8), _noise(1, 3, 8).cos())
    try:
        pairs = zip(rotate(*arguments), _rotate_both(rotate, *arguments), strict=True)
        return all(_same(theirs, ours, 1e-5) for theirs, ours in pairs)
    except _MISMATCHES:
        return False


def _rotate_both(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # The function is shared by all models of this architecture, also by one in training.
    if kwargs or len(args) != 4 or torch.is_grad_enabled():
        return original(*args, **kwargs)
    query, key, cos, sin = args
    if query.ndim != 4 or cos.shape != (len(query), *query.shape[2:]):
        return original(*args)
    return kernels.rotate(query, cos, sin), kernels.rotate(key, cos, sin)


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _same(theirs: Tensor, ours: Tensor, tolerance: float) -> bool:
    return theirs.shape == ours.shape and torch.allclose(theirs, ours, tolerance, tolerance)
