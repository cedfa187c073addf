"""Time pplflow beside its best peer on the same model, text, precision and threads.

    python benchmarks/speed.py --data DIR [--model NAME]... [--workload NAME]... [--size 1]

Times run from text to losses, with the model loaded. Exits 1 if the losses disagree.
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import speed_contenders as contenders
import torch
from speed_contenders import Run, Setup
from speed_workloads import NAMES, Workload, load_workload, necessary_work

# Of an item's summed loss. In 16 bits, lm-evaluation-harness also rounds its sums to 16 bits.
TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2}
COLUMNS = "{:10} {:>8} {:>10} {:>10} {:>22} {:>6} {:>9} {:>8} {:>8} {:>10}"
TITLES = "workload|tokens|pplflow/s|peer/s|peer|ratio|of limit|peak GB|peer GB|difference"


def batch_sizes(setup: Setup, workload: Workload) -> tuple[int, ...]:
    if workload.stride < workload.window:
        return (1,)
    # It takes many short texts to keep a GPU busy.
    return (32, 128, 512) if setup.device != "cpu" and workload.name != "long" else (1, 8, 32)


def race(
    ours: Executor, theirs: Executor, setup: Setup, workload: Workload, repeats: int
) -> tuple[list[Run], list[Run], str]:
    """Take turns, the peer at the batch size that was fastest in a first round."""
    overlapping = workload.stride < workload.window
    peer = contenders.transformers_loop if overlapping else contenders.lm_eval
    sides = {ours: contenders.pplflow, theirs: peer}
    for loading in [side.submit(contenders.load, sides[side], setup, workload) for side in sides]:
        loading.result()

    def run(side: Executor, batch_size: int = 1, part: Workload = workload) -> Run:
        return side.submit(contenders.run, setup, part, batch_size).result()

    warm_up = replace(workload, texts=[workload.texts[0][:2000]], endings=None)
    for side in sides:
        run(side, part=warm_up)
    trials = {size: run(theirs, size) for size in batch_sizes(setup, workload)}
    best = min(trials, key=lambda size: trials[size].seconds)
    our_runs, their_runs = [run(ours)], [trials[best]]
    for _ in range(repeats - 1):
        their_runs.append(run(theirs, best))
        our_runs.append(run(ours))
    return our_runs, their_runs, peer.__name__ + ("" if overlapping else f", batch {best}")


def compare(setup: Setup, workloads: list[Workload], repeats: int) -> bool:
    """Print one table, and return whether all losses agreed."""
    spawn = multiprocessing.get_context("spawn")
    ratios, agreed = [], True
    with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as theirs:
        for started in [side.submit(os.getpid) for side in (ours, theirs)]:
            started.result()
        limit = contenders.matmul_rate(setup)
        print(f"\n{setup.model}, {setup.dtype}, {setup.device}, {torch.get_num_threads()} threads")
        print(f"Matrix-multiply limit: {limit / 1e9:,.0f} GFLOP/s. Medians of {repeats} runs.")
        print(COLUMNS.format(*TITLES.split("|")), flush=True)
        for workload in workloads:
            tokens, operations = necessary_work(setup.model, workload)
            our_runs, their_runs, peer = race(ours, theirs, setup, workload, repeats)
            our_time, their_time = (median(r.seconds for r in rs) for rs in (our_runs, their_runs))
            difference = np.abs(np.divide(our_runs[0].losses, their_runs[0].losses) - 1).max()
            agreed &= bool(difference <= TOLERANCE[setup.dtype])
            ratios.append(their_time / our_time)
            row = COLUMNS.format(
                workload.name,
                f"{tokens:,}",
                f"{tokens / our_time:,.0f}",
                f"{tokens / their_time:,.0f}",
                peer,
                f"{ratios[-1]:.2f}",
                f"{operations / our_time / limit:.0%}",
                f"{our_runs[-1].peak_bytes / 1e9:.2f}",
                f"{their_runs[0].peak_bytes / 1e9:.2f}",
                f"{difference:.0e}",
            )
            print(row, flush=True)
    print(
        f"Geometric mean: {geometric_mean(ratios):.2f}x. Losses {'agree' if agreed else 'DIFFER'}."
    )
    return agreed


def options(description: str | None, *, window: int, size: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="see docs/engine.md")
    parser.add_argument("--workload", action="append", choices=NAMES, help="default: all")
    parser.add_argument("--size", type=float, default=size, help="scales the amount of text")
    parser.add_argument("--window", type=int, default=window)
    parser.add_argument("--repeats", type=int, default=3)
    return parser


def chosen_workloads(args: argparse.Namespace) -> list[Workload]:
    return [load_workload(n, args.data, args.window, args.size) for n in args.workload or NAMES]


def main() -> int:
    parser = options(__doc__, window=1024, size=1)
    parser.add_argument("--model", action="append", help="default: openai-community/gpt2")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=list(TOLERANCE))
    args = parser.parse_args()
    agreed = [
        compare(Setup(model, args.device, args.dtype), chosen_workloads(args), args.repeats)
        for model in args.model or ["openai-community/gpt2"]
    ]
    return int(not all(agreed))


if __name__ == "__main__":
    sys.exit(main())
