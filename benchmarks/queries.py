"""Questions to a store of 1,000 checkpoints and 200 slices, as whole commands.

    python benchmarks/queries.py FOLDER

The store is built in FOLDER, unless it is there already.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from big_store import CHECKPOINTS, INCIDENT, SERIES, big_store

PPLFLOW = Path(sys.executable).with_name("pplflow")
RUNS = 5
LAST_GOOD, NEWEST = (f"{SERIES}/checkpoint-{number * 100}" for number in (INCIDENT, CHECKPOINTS))
QUERIES = {
    "start-up": "SELECT 1",
    "one language's curve": "SELECT step, ppl FROM ppl_by_language WHERE language = 'es'",
    "one document's tokens": "SELECT position, token, nll FROM tokens "
    f"WHERE checkpoint = '{NEWEST}' AND doc_id = 'es-d0-0'",
}


def seconds(store: str, *arguments: str, status: int = 0) -> float:
    """The median of a few runs, each of which must end with `status`."""
    times = []
    for _ in range(RUNS):
        started = time.perf_counter()
        done = subprocess.run([PPLFLOW, *arguments, "--store", store], capture_output=True)
        times.append(time.perf_counter() - started)
        if done.returncode != status:
            raise SystemExit(f"{arguments} exited {done.returncode}:\n{done.stderr.decode()}")
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    store = big_store(parser.parse_args().folder)
    print(f"compare: {seconds(store, 'compare', LAST_GOOD, NEWEST):.2f} s")
    print(f"check: {seconds(store, 'check', status=3):.2f} s")
    for name, query in QUERIES.items():
        print(f"sql, {name}: {seconds(store, 'sql', query):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.html")
        taken = seconds(store, "report", "--output", str(report))
        print(f"report: {taken:.2f} s, {report.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
