"""Load a checkpoint from a local folder with every one of its tensors, or refuse it."""

import logging
import pickle
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, PreTrainedModel, modeling_utils
from transformers.utils import logging as transformers_logging

from pplflow.config.choices import DTypeName
from pplflow.config.errors import InputError
from pplflow.scoring.overrides import overridden

# torch.compile and DistributedDataParallel put these into the names of saved tensors.
_WRAPPER_NAMES = {r"^(?:module\.|_orig_mod\.)+": "", r"\._orig_mod\.": "."}
_UNADAPTED = (torch.nn.Embedding, torch.nn.Linear)


def resolve_device(device: str) -> str:
    """Turn "auto" into "cuda" or "cpu", and refuse a device that this machine lacks."""
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|mps|split|cuda(:(0|[1-9][0-9]*))?", device):
        raise InputError(f"Unknown device {device!r}: use auto, cpu, cuda, cuda:N, mps or split.")
    if device == "mps" and not torch.backends.mps.is_available():
        raise InputError("Device 'mps' is not available on this machine: use --device cpu.")
    if device not in ("cpu", "mps"):
        count = torch.cuda.device_count()
        if int(device.partition(":")[2] or 0) >= count:
            raise InputError(
                f"Device {device!r} is not available: torch sees {count} CUDA device(s). "
                "Choose another with --device."
            )
    return device


def load_model(
    folder: Path,
    *,
    device: str,
    dtype: DTypeName,
    trust_remote_code: bool = False,
    base: Path | None = None,
) -> PreTrainedModel:
    """Load the model in `folder`, or the PEFT adapter in `folder` on the model in `base`."""
    device = resolve_device(device)
    if base is None and (folder / "adapter_config.json").exists():
        raise InputError(f"{folder} is a PEFT adapter, and its base model was not given.")
    with silenced(), overridden(modeling_utils, "safe_open", _open_unmapped):
        with _refusing(base or folder):
            model = _load_weights(base or folder, device, dtype, trust_remote_code)
        if base is not None:
            with _refusing(folder):
                model = _apply_adapter(model, folder)
    model.eval().requires_grad_(False)
    return model


@contextmanager
def silenced() -> Iterator[None]:
    """Keep transformers' progress bars and advice off the screen."""
    verbosity = transformers_logging.get_verbosity()
    bars = transformers_logging.is_progress_bar_enabled()
    with warnings.catch_warnings(action="ignore"):
        transformers_logging.set_verbosity(logging.CRITICAL)
        transformers_logging.disable_progress_bar()
        try:
            yield
        finally:
            transformers_logging.set_verbosity(verbosity)
            if bars:
                transformers_logging.enable_progress_bar()


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def _refusing(folder: Path) -> Iterator[None]:
    """Report a library's complaint about `folder` as one line."""
    try:
        yield
    except InputError:
        raise
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"{folder} does not fit on the device: try --dtype bfloat16 or --device split."
        ) from error
    except pickle.UnpicklingError as error:
        raise InputError(
            f"The pickled weights in {folder} are damaged or hold more than tensors, and were "
            "not run: save the model as safetensors."
        ) from error
    except Exception as error:  # a damaged file can raise nearly any type
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{folder} needs its own Python code to load: read that code, then opt in with "
                "--trust-remote-code."
            ) from error
        raise InputError(
            f"Cannot load {folder} as a causal language model: {first_line(error)}"
        ) from error


def _open_unmapped(*args: Any, **kwargs: Any) -> Any:
    """Weights left mapped to their file would change when a trainer overwrites it."""
    return safe_open(*args, **kwargs | {"backend": "pread"})


def _load_weights(
    folder: Path, device: str, dtype: DTypeName, trust_remote_code: bool
) -> PreTrainedModel:
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json: give a folder that save_pretrained wrote.")
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=getattr(torch, dtype),
        device_map={"cpu": None, "split": "auto"}.get(device, device),
        trust_remote_code=trust_remote_code,
        local_files_only=True,
        weights_only=True,
        key_mapping=_WRAPPER_NAMES,
        ignore_mismatched_sizes=True,  # refused below, by name
        output_loading_info=True,
    )
    model, report = loaded
    _refuse_tensors(folder, "lacks", report["missing_keys"])
    _refuse_tensors(folder, "has the wrong shape for", (k[0] for k in report["mismatched_keys"]))
    _refuse_tensors(folder, "has no place in its config for", _dropped(model, report))
    if not any(folder.glob("model*.safetensors")):  # pickles are mapped too
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()
    return cast(PreTrainedModel, model)


def _dropped(model: PreTrainedModel, report: dict[str, Any]) -> list[str]:
    """Unused tensors that belong to the language model: a further layer, or a missing bias.

    Others, such as a value head or a vision tower, play no part in the losses.
    """

    def kind(name: str) -> str:
        return re.sub(r"\.\d+\.", ".", name).removesuffix(".bias").removesuffix(".weight")

    if getattr(model.config.get_text_config(), "num_nextn_predict_layers", 0):
        return []  # layers for multi-token prediction are saved after the model's own
    kinds = {kind(name) for name, _ in model.named_parameters()}
    return [name for name in report["unexpected_keys"] if kind(name) in kinds]


def _refuse_tensors(folder: Path, fault: str, tensors: Iterable[str]) -> None:
    if names := sorted(tensors):
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise InputError(
            f"{folder} {fault} the tensor {names[0]}{more}: its weights and config do not "
            "describe one whole causal language model. Save it again."
        )


def _apply_adapter(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    try:
        import peft
    except ImportError as error:
        raise InputError(
            f"{folder} is a PEFT adapter: install the extra with `pip install 'pplflow[peft]'`."
        ) from error

    config: Any = peft.PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise InputError(
            f"The adapter in {folder} adds or looks for prompt tokens, which cannot be scored: "
            "only adapters that change weights, such as LoRA, are supported."
        )
    config.inference_mode = True
    _fit_added_tokens(model, folder, peft.load_peft_weights(str(folder), device="cpu"))
    adapted: Any = peft.PeftModel(model, config)
    report = adapted.load_adapter(str(folder), "default", torch_device="cpu")
    _refuse_tensors(folder, "lacks", report.missing_keys)
    # PEFT saves retrained embeddings twice, and reports the spare copy.
    unused = [
        k for k in report.unexpected_keys if not re.search("modules_to_save|token_adapter", k)
    ]
    _refuse_tensors(folder, "has no place in its base model for", unused)
    # Merged into 16-bit weights, much of a small update would be rounded away. Merged into an
    # embedding, it would also change an output layer that is tied to it.
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if model.dtype == torch.float32 and (type(embedding), type(head)) == _UNADAPTED:
        return cast(PreTrainedModel, adapted.merge_and_unload())
    return cast(PreTrainedModel, adapted.get_base_model())


def _fit_added_tokens(model: PreTrainedModel, folder: Path, saved: dict[str, torch.Tensor]) -> None:
    """Resize the embeddings to those that an adapter trained with added tokens has saved."""
    names = {module: name for name, module in model.named_modules()}

    def saved_rows(layer: torch.nn.Module) -> int | None:
        whole = rf"\b{re.escape(names[layer])}\.(?!lora_)(\w+\.)*weight$"
        return next((len(tensor) for key, tensor in saved.items() if re.search(whole, key)), None)

    embedding: Any = model.get_input_embeddings()
    head: Any = model.get_output_embeddings()
    rows = saved_rows(embedding)
    if rows is None:
        return
    if rows > len(head.weight) and head.weight is not embedding.weight and not saved_rows(head):
        raise InputError(
            f"The adapter in {folder} adds tokens but lacks their rows of {names[head]}, which "
            f"would be random: add {names[head]} to its modules_to_save."
        )
    model.resize_token_embeddings(rows, mean_resizing=False)
