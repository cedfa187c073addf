"""Per-token losses of windows."""

from collections.abc import Callable, Sequence

import torch
from transformers import PreTrainedModel

from pplflow.config.errors import InputError
from pplflow.scoring.sequences import Losses, Window


class Engine:
    def __init__(
        self,
        model: PreTrainedModel,
        *,
        window: int,
        temperature: float = 1.0,
        batch_tokens: int | None = None,
        lent: bool = False,
        plain: bool = False,
    ) -> None:
        self._model = model
        self._temperature = temperature
        self.path = "plain"
        self.fallback_reason: str | None = None

    def score(
        self,
        windows: Sequence[Window],
        *,
        greedy: bool = False,
        on_progress: Callable[[int], None] | None = None,
    ) -> list[Losses]:
        model, results = self._model, []
        modes = {module: module.training for module in model.modules()}
        model.eval()
        try:
            for window in windows:
                size = model.get_input_embeddings().weight.shape[0]
                if max(window.inputs.max(initial=0), window.targets.max(initial=0)) >= size:
                    raise InputError(f"A token id is past the model's {size} embeddings.")
                with torch.no_grad():
                    ids = torch.tensor(window.inputs, device=model.device).long()
                    logits = model(ids[None], use_cache=False).logits[0]
                    logits = logits[window.positions.tolist()].float() / self._temperature
                    targets = torch.tensor(window.targets, device=logits.device).long()
                    nll = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
                    best = (logits.argmax(-1) == targets).cpu().numpy() if greedy else None
                results.append(Losses(nll.cpu().numpy(), best))
                if on_progress:
                    on_progress(len(targets))
        finally:
            for module, mode in modes.items():
                module.training = mode
        return results
