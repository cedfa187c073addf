"""Find the checkpoints that a config names, with their series, steps and readiness."""

import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from pplflow.config.errors import InputError
from pplflow.config.loading import is_pattern, matches_of
from pplflow.config.suite import Config, SeriesConfig
from pplflow.scoring.folders import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    MODEL_WEIGHTS,
    VOCABULARIES,
    is_complete,
    weight_files,
)

TRAINER_STATE = "trainer_state.json"
_STEP_FOLDER = re.compile(
    r"(?:(?:.*[-_=.])?(?:checkpoint|ckpt|step|iter|iteration)[-_=]?)?(\d{1,18})"
    r"(?:[-_](?:hf|unsharded))?",
    re.IGNORECASE,
)
_MOVING_FOLDERS = {"latest", "last", "best", "final"}
# A folder that nothing has touched for this long is no longer being written.
_SETTLED_SECONDS = 3600


@dataclass(frozen=True)
class Candidate:
    location: str  # an absolute folder, or a Hub name
    name: str
    series: str
    series_origin: str
    series_is_named: bool
    tokenizer: str | None
    is_lone: bool  # asked for by name, rather than found as part of a training run
    step: int | None = None
    max_age_hours: float | None = None  # of its series' newest checkpoint


def discover(config: Config, scored: Collection[str] = ()) -> list[Candidate]:
    """Newest first, the series taking turns: one's backlog never delays another's latest.

    A glob passes over the step folders among `scored` that have lost their weights since.
    """
    if not config.series:
        raise InputError("no model to score: give --model, or `series` in a config")
    found: dict[tuple[str, str], Candidate] = {}
    origins: dict[str, str] = {}
    for series in config.series:
        for candidate in _candidates(series, scored):
            twin = found.setdefault((candidate.series, candidate.name), candidate)
            origin = origins.setdefault(candidate.series, candidate.series_origin)
            if twin.location != candidate.location or (
                origin != candidate.series_origin and not candidate.series_is_named
            ):
                raise InputError(
                    f"{origin} and {candidate.series_origin} would both be the series "
                    f"'{candidate.series}': give each its own name under `series` in a config"
                )
    by_step = sorted(found.values(), key=lambda c: (c.step is not None, -(c.step or 0)))
    turns: defaultdict[str, Iterator[int]] = defaultdict(count)
    return sorted(by_step, key=lambda candidate: next(turns[candidate.series]))


def without_empty_globs(config: Config) -> tuple[Config, list[str]]:
    """The config less its globs that match no checkpoint, and the error that each of them is."""
    kept, errors = [], []
    for series in config.series:
        locations = []
        for location in series.checkpoints:
            try:
                if is_pattern(location):
                    _matching_folders(location)
                locations.append(location)
            except InputError as error:
                errors.append(str(error))
        if locations:
            kept.append(series.model_copy(update={"checkpoints": locations}))
    return config.model_copy(update={"series": kept}), errors


def reason_to_wait(candidate: Candidate) -> str | None:
    """Why a training run's folder cannot be scored yet. Trainer writes its state file last."""
    try:
        return None if candidate.is_lone else _unfinished(candidate)
    except FileNotFoundError:
        return "it is being deleted"
    except OSError:  # unreadable, which the attempt to score it reports
        return None


def step_of(location: str) -> int | None:
    """Ask anew each time: a folder such as `latest` holds another step after every save."""
    path = Path(location)
    if not path.is_absolute():
        numbered = re.fullmatch(r"step[-_]?(\d+)(-.*)?", location.partition("@")[2])
    elif isinstance(step := (_trainer_state(path) or {}).get("global_step"), int):
        return step
    else:
        numbered = _STEP_FOLDER.fullmatch(path.name)
    return int(numbered[1]) if numbered else None


def training_log(candidate: Candidate) -> list[tuple[int, str, float]]:
    """Every number that Trainer logged up to this checkpoint, as (step, name, value)."""
    entries = (_trainer_state(Path(candidate.location)) or {}).get("log_history")
    return [
        (entry["step"], name, float(value))
        for entry in (entries if isinstance(entries, list) else [])
        if isinstance(entry, dict) and isinstance(entry.get("step"), int)
        for name, value in entry.items()
        if name != "step" and isinstance(value, int | float)
    ]


def _unfinished(candidate: Candidate) -> str | None:
    folder = Path(candidate.location)
    touched = max(path.lstat().st_mtime for path in [folder, *folder.iterdir()])
    if time.time() - touched > _SETTLED_SECONDS:
        return None
    if _trainer_state(folder) is not None:
        # Rotation deletes files in any order. Weights that are all there but unreadable are broken.
        return "it is being deleted" if _lacks_files(candidate) else None
    by_trainer = (folder / "training_args.bin").exists() or any(
        folder.parent.glob(f"*/{TRAINER_STATE}")
    )
    awaits_state = by_trainer and candidate.step is not None
    if awaits_state or not is_complete(folder) or _lacks_files(candidate):
        return "it is still being written"
    return None


def _candidates(series: SeriesConfig, scored: Collection[str]) -> Iterator[Candidate]:
    for location in series.checkpoints:
        if is_pattern(location):
            for folder in _matching_folders(location):
                if not (str(folder) in scored and _is_cleared(folder)):
                    yield _candidate(str(folder), series, matched=True)
        else:
            yield _candidate(location, series, matched=False)


def _matching_folders(pattern: str) -> list[Path]:
    # A link such as `latest` is not a second checkpoint beside its target.
    folders = sorted(map(Path, matches_of(pattern)), key=Path.is_symlink, reverse=True)
    distinct = {
        folder.resolve(): folder
        for folder in folders
        if _STEP_FOLDER.fullmatch(folder.name) or _has_config(folder)
    }
    if not distinct:
        raise InputError(f"no checkpoint folder matches {pattern}: check the path")
    return sorted(distinct.values())


def _candidate(location: str, series: SeriesConfig, *, matched: bool) -> Candidate:
    path = Path(location)
    in_run = False
    if path.is_absolute():
        in_run = bool(_STEP_FOLDER.fullmatch(path.name)) or path.name in _MOVING_FOLDERS
        origin = path.parent if in_run else path
        series_name, series_origin = series.name or origin.name, str(origin.resolve())
        name = f"{series_name}/{path.name}" if in_run or series.name else path.name
        if name == f"{path.name}/{path.name}" and not in_run:
            name = path.name
    else:
        series_origin = location.partition("@")[0]
        series_name, name = series.name or series_origin, location
    return Candidate(
        location=location,
        name=name,
        series=series_name,
        series_origin=series_origin,
        series_is_named=series.name is not None,
        tokenizer=series.tokenizer,
        is_lone=not (matched or (in_run and path.is_dir())),
        step=step_of(location),
        max_age_hours=series.max_age_hours,
    )


def _lacks_files(candidate: Candidate) -> bool:
    """Whether its config or any weights are missing, or a tokenizer that its neighbours have."""
    folder = Path(candidate.location)
    try:
        weights = weight_files(folder, ADAPTER_WEIGHTS + MODEL_WEIGHTS)
    except InputError:  # an index that is there, but unreadable
        return False
    if not (weights and all(map(Path.exists, weights)) and _has_config(folder)):
        return True
    if candidate.tokenizer or candidate.step is None or _has_vocabulary(folder):
        return False
    neighbours = (path for path in folder.parent.iterdir() if _STEP_FOLDER.fullmatch(path.name))
    return any(map(_has_vocabulary, neighbours))


def _is_cleared(folder: Path) -> bool:
    """Rotation may leave the folder itself, and people keep the logs of what they delete."""
    weights = (file for name in ("*.safetensors", "*model*.bin") for file in folder.glob(name))
    return bool(_STEP_FOLDER.fullmatch(folder.name)) and not any(weights)


def _has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in VOCABULARIES)


def _has_config(folder: Path) -> bool:
    # Unlike `Path.exists`, this takes an unreadable folder, such as `lost+found`, for a no.
    return any(os.path.exists(folder / name) for name in (CONFIG, ADAPTER_CONFIG))  # noqa: PTH110


def _trainer_state(folder: Path) -> dict[str, Any] | None:
    try:
        state = json.loads((folder / TRAINER_STATE).read_bytes())
    except (OSError, ValueError):
        return None
    return state if isinstance(state, dict) else None
