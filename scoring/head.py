"""The output layer, run a block at a time so that tokens x vocabulary logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pplflow.scoring.kernels import linear_in_float32, log_sum_exp
from pplflow.scoring.overrides import UnsupportedError, overridden

# Rows and columns of one block of logits. On the CPU, its 16 MB stay in the last cache.
_CPU_BLOCK = (2048, 2048)
_GPU_BLOCK = (8192, 8192)
_TARGETS_AT_ONCE = 4096

Forward = Callable[[], Tensor]  # runs the model and returns its logits


@dataclass(frozen=True, slots=True)
class Head:
    """logits = cap * tanh(scale * layer(hidden) / cap), or without a cap, scale * layer(hidden)."""

    layer: torch.nn.Linear
    scale: float = 1.0
    cap: float | None = None

    def inputs(self, forward: Forward) -> Tensor:
        """Run the model up to this layer, and return what it was given: rows x width."""
        given = []

        def intercept(hidden: Tensor) -> Tensor:
            given.append(hidden)
            return hidden.new_zeros(1, 1, self.layer.out_features)

        with overridden(self.layer, "forward", intercept):
            forward()
        if len(given) != 1 or given[0].ndim != 3 or len(given[0]) != 1:
            raise UnsupportedError("its output layer does not run once, on one row per token")
        return given[0][0].to(self.layer.weight.device)

    def losses(
        self, hidden: Tensor, sources: Tensor, targets: Tensor, temperature: float, greedy: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Each target's loss given `hidden[source]`, and if asked, whether it was the likeliest."""
        height, width = _CPU_BLOCK if hidden.device.type == "cpu" else _GPU_BLOCK
        parts = [self._sweep(rows, width, temperature, greedy) for rows in hidden.split(height)]
        normalizers, likeliest = (torch.cat(part)[sources] for part in zip(*parts, strict=True))
        pairs = zip(sources.split(_TARGETS_AT_ONCE), targets.split(_TARGETS_AT_ONCE), strict=True)
        logits = torch.cat([self._target_logits(hidden[rows], ids) for rows, ids in pairs])
        # The two terms round differently, which could put a certain token just below zero.
        nll = (normalizers - self.finish(logits, temperature)).clamp_(min=0)
        return nll, likeliest == targets if greedy else None

    def finish(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        """Do, in place, what the model does to the layer's output."""
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap / temperature)
        return logits if self.scale == temperature else logits.mul_(self.scale / temperature)

    def _sweep(
        self, hidden: Tensor, width: int, temperature: float, greedy: bool
    ) -> tuple[Tensor, Tensor]:
        """Per row: the log-sum-exp of all logits, and (only if `greedy`) the id of the highest."""
        weights = self.layer.weight.split(width)
        biases = [None] * len(weights) if self.layer.bias is None else self.layer.bias.split(width)
        # Made beforehand: small results left between the blocks' logits would fragment the heap.
        normalizers, peaks = hidden.new_empty(2, len(weights), len(hidden), dtype=torch.float32)
        columns = torch.empty_like(peaks, dtype=torch.int64)
        for i, block in enumerate(zip(weights, biases, strict=True)):
            logits = self.finish(linear_in_float32(hidden, block), temperature)
            if greedy:
                torch.max(logits, 1, out=(peaks[i], columns[i]))
            normalizers[i] = log_sum_exp(logits)
            del logits
        normalizer = normalizers.logsumexp(0)
        if not greedy:
            return normalizer, normalizer
        best = peaks.argmax(0)
        return normalizer, best * width + columns.gather(0, best[None])[0]

    def _target_logits(self, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = self.layer.weight[targets].float().mul_(hidden).sum(1)
        return logits if self.layer.bias is None else logits + self.layer.bias[targets]


def find_head(layer: torch.nn.Module | None, forward: Forward) -> Head:
    """Measure what the model does after its output layer, by feeding known values through it.

    Configs name their scales and caps in many ways, and a model's real logits may be too small
    to show a cap.
    """
    if type(layer) is not torch.nn.Linear or layer.weight.is_meta:
        raise UnsupportedError("its output layer is not a plain linear layer")
    small, huge = 2.0**-20, 2.0**40
    ramp = torch.linspace(-200, 200, layer.out_features, device=layer.weight.device)
    ramp[0], ramp[-1] = small, huge
    with overridden(layer, "forward", lambda _: ramp.clone()[None, None]):
        logits = forward()
    if logits.shape == (1, 1, len(ramp)):
        logits = logits[0, 0].to(ramp)
        scale, top = float(logits[0]) / small, float(logits[-1])
        head = Head(layer, scale, top if 0 < top < scale * huge / 2 else None)
        if torch.allclose(head.finish(ramp), logits, rtol=1e-5, atol=1e-6):
            return head
    raise UnsupportedError("it changes its logits by more than a scale and a soft cap")
