"""Score a tiny random model of every causal architecture in the installed transformers.

    python benchmarks/architectures.py [MODEL_TYPE ...]

Each must give its own losses within 1e-3, or be refused. Exits 1 if any number is wrong.
"""

import argparse
import logging
import sys
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pplflow.config.errors import InputError
from pplflow.scoring.engine import Engine
from pplflow.scoring.loading import first_line, silenced

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny_architectures as tiny

TOLERANCE = 1e-3


def judge(model_type: str) -> tuple[str, str]:
    windows = tiny.mixed_windows()
    try:
        model = tiny.tiny_model(model_type)
        expected = tiny.obvious_losses(model, windows)
    except Exception as error:
        return "unbuilt", f"{type(error).__name__}: {first_line(error)}"
    try:
        engine = Engine(model, window=tiny.LIMIT)
    except InputError as error:
        return "refused", str(error)
    difference = tiny.largest_difference(engine.score(windows), expected)
    outcome = engine.path if difference <= TOLERANCE else "WRONG"
    return outcome, f"{difference:.0e} {engine.fallback_reason or ''}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    logging.getLogger("pplflow").setLevel(logging.ERROR)
    counts: Counter[str] = Counter()
    for model_type in parser.parse_args().model_types:
        with silenced():
            outcome, detail = judge(model_type)
        counts[outcome] += 1
        print(f"{model_type:28} {outcome:8} {detail[:130]}", flush=True)
    print(f"transformers {transformers.__version__}, torch {torch.__version__}: {dict(counts)}")
    return int("WRONG" in counts)


if __name__ == "__main__":
    sys.exit(main())
