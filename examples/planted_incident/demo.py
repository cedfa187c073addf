"""Train a tiny model with a planted incident, and let pplflow find it.

python examples/planted_incident/demo.py [FOLDER]
"""

import argparse
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from training import SAVE_EVERY, SPANISH_UNTIL, SPIKE, STEPS, train, write_held_out

REGRESSION = 3


def pplflow(folder: Path, *arguments: str, expect: int = 0) -> None:
    print(f"\n$ pplflow {subprocess.list2cmdline(arguments)}", flush=True)
    command = Path(sysconfig.get_path("scripts"), "pplflow")
    status = subprocess.run([command, *arguments], cwd=folder).returncode
    if status != expect:
        sys.exit(f"pplflow {arguments[0]} exited with {status}, where {expect} was expected")


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("pplflow.yaml"), folder)
    write_held_out(folder / "held-out.jsonl")
    if not (folder / f"tiny/checkpoint-{STEPS}/trainer_state.json").exists():
        print(f"Training for {STEPS} steps. The learning rate spikes at step {SPIKE.start}, and")
        print(f"Spanish leaves the mix after step {SPANISH_UNTIL}.", flush=True)
        train(folder / "tiny")

    good, newest, calm, spiked = (
        f"tiny/checkpoint-{step}"
        for step in (SPANISH_UNTIL, STEPS, SPIKE[-1] - SAVE_EVERY, SPIKE[-1])
    )
    store = ("--store", "store")
    pplflow(folder, "run", "pplflow.yaml")
    pplflow(folder, "check", *store, expect=REGRESSION)
    pplflow(folder, "compare", good, newest, *store)
    pplflow(folder, "sql", f"FROM training_between('{calm}', '{spiked}')", *store)
    pplflow(folder, "report", "--config", "pplflow.yaml", "--output", "report.html")
    print(f"\nOpen {(folder / 'report.html').resolve().as_uri()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("build/planted-incident"))
    main(parser.parse_args().folder)
