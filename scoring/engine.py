"""Per-token losses of windows, on the fastest path that gives the model's own answer."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from transformers import PreTrainedModel

from pplflow.config.errors import InputError, PplflowError
from pplflow.scoring.batches import Batch, by_prefix, pack
from pplflow.scoring.fusing import lay_out_weights
from pplflow.scoring.kernels import prefers_onednn
from pplflow.scoring.loading import silenced
from pplflow.scoring.memory import cap_onednn_caches, reuse_freed_memory
from pplflow.scoring.overrides import UnsupportedError, evaluating
from pplflow.scoring.passes import PlainPass, Scores, TunedPass, rope_settings
from pplflow.scoring.probe import choose_pass
from pplflow.scoring.sequences import Losses, Window

_log = logging.getLogger(__name__)

_CPU_BATCH_TOKENS = 2048
_GPU_BATCH_TOKENS = 16384


class Engine:
    """Scores windows with one model.

    A `lent` model belongs to a training loop. It is handed back as it came after every call, and
    is probed anew in each, since its weights, modules and dtype may have changed.
    """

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
        self._model = _unwrapped(model)
        self._window = window
        self._temperature = temperature
        self._lent = lent
        self._plain = plain
        on_cpu = self._model.device.type == "cpu"
        self.batch_tokens = batch_tokens or (_CPU_BATCH_TOKENS if on_cpu else _GPU_BATCH_TOKENS)
        self.fallback_reason: str | None = None
        if prefers_onednn(next(self._model.parameters())):
            cap_onednn_caches()
        if on_cpu and not lent:
            reuse_freed_memory()
            lay_out_weights(self._model)
        with evaluating(self._model):
            self._probe()

    @property
    def path(self) -> Literal["tuned", "plain"]:
        return "tuned" if isinstance(self._pass, TunedPass) else "plain"

    def score(
        self,
        windows: Sequence[Window],
        *,
        greedy: bool = False,
        on_progress: Callable[[int], None] | None = None,
    ) -> list[Losses]:
        """The losses of each window, in order. `on_progress` gets each count of new tokens."""
        nothing = Losses(np.empty(0, np.float32), np.empty(0, np.bool_) if greedy else None)
        done = {i: nothing for i, window in enumerate(windows) if not len(window.targets)}
        with evaluating(self._model):
            if self._lent:
                self._probe()
            apart: set[int] = set()
            while len(done) < len(windows):
                batches = self._batches(windows, set(done), set(apart))
                for batch, scores in self._until_setback(batches, greedy):
                    settled = dict(_per_window(windows, batch, scores))
                    if len(settled) > 1:
                        # No mask hides a NaN, so it may have come from another window.
                        apart.update(i for i in settled if np.isnan(settled[i].nll).any())
                        settled = {i: settled[i] for i in settled if i not in apart}
                    done.update(settled)
                    if on_progress is not None:
                        on_progress(sum(len(each.nll) for each in settled.values()))
        return [done[i] for i in range(len(windows))]

    def _probe(self) -> None:
        self._vocabulary = _vocabulary(self._model)
        with silenced():
            self._use(*choose_pass(self._model, self._window, self._vocabulary, plain=self._plain))

    def _use(self, chosen: PlainPass | TunedPass, reason: str | None) -> None:
        if reason is not None and self.fallback_reason is None:
            _log.warning("%s takes the slower plain path: %s.", type(self._model).__name__, reason)
        self._pass, self.fallback_reason = chosen, reason

    def _until_setback(
        self, batches: Iterator[Batch], greedy: bool
    ) -> Iterator[tuple[Batch, Scores]]:
        """Score the batches. On a setback, settle for a slower way and stop early."""
        running = None
        for batch in batches:
            # A GPU is still at work on the batch before while this one is packed.
            if running is not None:
                yield running
            self._check_ids(batch)
            try:
                running = batch, self._pass.scores(batch, self._temperature, greedy)
            except UnsupportedError as error:  # it showed only in a longer window
                head = self._pass.head if self.path == "tuned" else None
                self._use(PlainPass(self._model, head), str(error))
                return
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
                if len(batch.members) == 1:
                    raise PplflowError(
                        f"Out of memory on a single window of {len(batch.ids)} tokens: use a "
                        "smaller --window, --dtype bfloat16 or --device split."
                    ) from error
                self.batch_tokens = len(batch.ids) // 2
                _log.warning("Out of memory: going on with %d tokens a batch.", self.batch_tokens)
                return
        if running is not None:
            yield running

    def _batches(
        self, windows: Sequence[Window], done: set[int], apart: set[int]
    ) -> Iterator[Batch]:
        # LongRoPE picks its frequencies by the longest window in the batch, so keep sides apart.
        limits = [
            entry["original_max_position_embeddings"]
            for entry in rope_settings(self._model)
            if "original_max_position_embeddings" in entry
        ]
        groups = defaultdict(list)
        for i, window in enumerate(windows):
            if i in apart and i not in done:
                yield from pack(windows, [i], 0)
            elif i not in done:
                groups[sum(len(window.inputs) > limit for limit in limits)].append(i)
        budget = self.batch_tokens if self.path == "tuned" else 0
        for members in groups.values():
            yield from pack(windows, by_prefix(windows, members), budget)

    def _check_ids(self, batch: Batch) -> None:
        ids = np.concatenate([batch.ids, batch.targets])
        if len(outside := ids[(ids < 0) | (ids >= self._vocabulary)]):
            raise InputError(
                f"Token id {outside[0]} is past the model's {self._vocabulary} embeddings: the "
                "tokenizer does not belong to this model. Name the right one with --tokenizer."
            )


def _per_window(
    windows: Sequence[Window], batch: Batch, scores: Scores
) -> Iterator[tuple[int, Losses]]:
    nll, greedy = (None if part is None else part.cpu().numpy() for part in scores)
    assert nll is not None
    end = 0
    for member in batch.members:
        start, end = end, end + len(windows[member].targets)
        yield member, Losses(nll[start:end], None if greedy is None else greedy[start:end])


def _unwrapped(model: PreTrainedModel) -> PreTrainedModel:
    """The model inside torch.compile and the data-parallel wrappers."""
    parallel = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
    inner: Any = model.module if isinstance(model, parallel) else model._modules.get("_orig_mod")
    return model if inner is None else _unwrapped(inner)


def _vocabulary(model: PreTrainedModel) -> int:
    """How many ids the model can both read and predict."""
    layers: Any = (model.get_input_embeddings(), model.get_output_embeddings())
    weights = [layer.weight for layer in layers if hasattr(layer, "weight")]
    sizes = [len(weight) for weight in weights if weight.ndim == 2]  # a sharded one may be flat
    return int(min(sizes) if sizes else model.config.get_text_config().vocab_size)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        phrase in str(error) for phrase in ("can't allocate memory", "out of memory")
    )
