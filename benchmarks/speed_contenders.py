"""pplflow and its peers. Each side lives in its own process, so neither tunes the other."""

import gc
import io
import re
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch
import transformers
from speed_workloads import Workload

Score = Callable[[Workload, int], list[float]]  # (workload, batch size) -> each item's summed loss


@dataclass(frozen=True)
class Setup:
    model: str
    device: str
    dtype: str


@dataclass(frozen=True)
class Run:
    seconds: float
    losses: list[float]
    peak_bytes: float  # since before the model was loaded


def pplflow(setup: Setup, workload: Workload) -> Score:
    from pplflow.scoring import Scorer

    scorer = Scorer(
        setup.model,
        protocol=workload.protocol,
        window=workload.window,
        stride=workload.stride,
        device=setup.device,
        dtype=setup.dtype,
    )

    def score(workload: Workload, _batch_size: int) -> list[float]:
        if workload.endings is None:
            return [each.nll_sum for each in scorer.score(workload.texts)]
        items = scorer.score_choices(zip(workload.texts, workload.endings, strict=True))
        return [each.nll_sum for item in items for each in item]

    return score


def lm_eval(setup: Setup, workload: Workload) -> Score:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    harness = HFLM(setup.model, device=setup.device, dtype=setup.dtype, max_length=workload.window)

    def score(workload: Workload, batch_size: int) -> list[float]:
        harness.batch_size_per_gpu = batch_size
        if workload.endings is None:
            requests = [Instance("loglikelihood_rolling", {}, (t,), 0) for t in workload.texts]
            return [-total for total in harness.loglikelihood_rolling(requests)]
        items = zip(workload.texts, workload.endings, strict=True)
        pairs = [(context, ending) for context, endings in items for ending in endings]
        requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
        return [-total for total, _ in harness.loglikelihood(requests)]

    return score


def transformers_loop(setup: Setup, workload: Workload) -> Score:
    """For overlapping windows, which lm-evaluation-harness lacks."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(setup.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(setup.model, dtype=setup.dtype)
    model.to(setup.device)

    @torch.inference_mode()
    def total(text: str) -> float:
        ids = [tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)]
        tokens = torch.tensor(ids, device=setup.device)
        nll, start, done = 0.0, 0, 1
        while done < len(tokens):
            end = min(start + workload.window + 1, len(tokens))
            logits = model(tokens[None, start : end - 1], use_cache=False).logits[0]
            logits, targets = logits[done - end :].float(), tokens[done:end]
            nll += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
            start, done = start + workload.stride, end
        return nll

    return lambda workload, _batch_size: [total(text) for text in workload.texts]


_loaded: dict[str, Score] = {}


def load(contender: Callable[[Setup, Workload], Score], setup: Setup, workload: Workload) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    _loaded.clear()
    gc.collect()
    if setup.device != "cpu":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    elif Path("/proc/self/clear_refs").exists():
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    _loaded["score"] = contender(setup, workload)


def run(setup: Setup, workload: Workload, batch_size: int) -> Run:
    start = time.perf_counter()
    with redirect_stderr(io.StringIO()):  # the peer's progress bars
        losses = _loaded["score"](workload, batch_size)
    return Run(time.perf_counter() - start, losses, _peak_bytes(setup))


def _peak_bytes(setup: Setup) -> float:
    if setup.device != "cpu":
        return torch.cuda.max_memory_allocated()
    if not Path("/proc/self/status").exists():
        return float("nan")
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def matmul_rate(setup: Setup) -> float:
    """Floating-point operations a second in large products, by the fastest library in torch."""
    size, burst = (2048, 2) if setup.device == "cpu" else (8192, 50)
    a, b, out = torch.randn(3, size, size, device=setup.device).to(getattr(torch, setup.dtype))
    products = [lambda: torch.mm(a, b, out=out)]
    if setup.device == "cpu" and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(b, size)
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(a, packed, None, "none", [], ""))
    # A GPU settles at the clock rate that it can keep up. A CPU is slowed only by its neighbours.
    pick = min if setup.device == "cpu" else median
    return 2 * size**3 / min(pick(_times(product, burst)) / burst for product in products)


def _times(product: Callable[[], torch.Tensor], burst: int) -> list[float]:
    times: list[float] = []
    while sum(times) < 3:
        start = time.perf_counter()
        for _ in range(burst):
            out = product()
        out[0, 0].item()  # waits for the device
        times.append(time.perf_counter() - start)
    return times
