"""Change a model for the length of a `with` block, and leave no trace afterwards."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from transformers import PreTrainedConfig


class UnsupportedError(Exception):
    """The model does something that a shortcut cannot reproduce. The message says what."""


@contextmanager
def overridden(owner: object, name: str, value: object) -> Iterator[None]:
    attributes: dict[str, Any] = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.update(before)
        if not before:
            del attributes[name]


@contextmanager
def attention_named(config: PreTrainedConfig, name: str) -> Iterator[None]:
    # The public setter also rewrites sub-configs, and could not be undone exactly.
    with overridden(config, "_attn_implementation_internal", name):
        yield


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """No dropout, gradients or lowered precision, and no draw from the caller's random numbers."""
    devices = {parameter.device for parameter in model.parameters()}
    with ExitStack() as stack:
        for module in model.modules():
            if module.training:
                stack.enter_context(overridden(module, "training", False))
        for kind in {device.type for device in devices} - {"meta"}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(_exact_float32())
        gpus = [device for device in devices if device.type == "cuda"]
        stack.enter_context(torch.random.fork_rng(gpus))
        # Not inference_mode: a buffer cached under it would break the next backward pass.
        stack.enter_context(torch.no_grad())
        yield


@contextmanager
def _exact_float32() -> Iterator[None]:
    """Training often lets float32 products run in TF32 or bfloat16, by either of two switches."""
    libraries: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    backends = [library.matmul for library in libraries]
    settings = [backend.fp32_precision for backend in backends]
    overall = "highest"
    with suppress(RuntimeError):  # if the backends were set one by one
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, setting in zip(backends, settings, strict=True):
            backend.fp32_precision = setting
