"""Turn a YAML file and command-line flags into one validated config with absolute paths."""

import glob
import os
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from pplflow.config.corpus import LABEL_OPTIONS, stem
from pplflow.config.errors import InputError
from pplflow.config.locations import is_url
from pplflow.config.suite import Config, SeriesConfig

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@.+)?")


@dataclass(frozen=True)
class Flags:
    """Command-line settings. They win over the file's; their paths start at the working folder."""

    models: Sequence[str] = ()
    corpora: Sequence[str] = ()
    store: str | None = None
    suite: str | None = None
    series: str | None = None
    tokenizer: str | None = None
    corpus_settings: dict[str, Any] = field(default_factory=dict)
    scoring_settings: dict[str, Any] = field(default_factory=dict)


def load_config(file: str | os.PathLike[str] | None, flags: Flags | None = None) -> Config:
    flags = flags or Flags()
    if file and (flags.models or flags.corpora) and _is_data(Path(file)):
        raise InputError(f"{file} is no config: put quotes around a glob, or repeat the flag")
    here = Path.cwd()
    folder = _expanded(file).absolute().parent if file else here
    settings = _read_yaml(_expanded(file)) if file else {}
    store_folder = folder if "store" in settings and not flags.store else here
    if flags.corpora:
        settings["corpora"] = list(flags.corpora)
    settings |= _given({"store": flags.store, "name": flags.suite})
    settings["scoring"] = _updated(settings.get("scoring") or {}, flags.scoring_settings)
    if isinstance(settings.get("corpora"), list):
        settings["corpora"] = [_corpus(c, flags.corpus_settings) for c in settings["corpora"]]
    try:
        corpora = Config.model_validate(settings).corpora
        # Validated again, since the full path can change a name: `*.txt` takes its folder's.
        corpora = [corpus.anchored(here if flags.corpora else folder) for corpus in corpora]
        config = Config.model_validate(settings | {"corpora": corpora})
    except ValidationError as error:
        raise InputError(f"{f'{file}: ' if file else ''}{_explain(error)}") from None

    store = config.store if is_url(config.store) else _absolute(config.store, store_folder)
    series = [_anchored(series, folder) for series in config.series]
    config = config.model_copy(update={"store": store, "series": series})
    if flags.models:
        config = with_models(config, flags.models, here)
    tokenizer = flags.tokenizer and _model_location(flags.tokenizer, here)
    overrides = _given({"name": flags.series, "tokenizer": tokenizer})
    return config.model_copy(
        update={"series": [series.model_copy(update=overrides) for series in config.series]}
    )


def with_models(config: Config, models: Sequence[str], folder: Path) -> Config:
    """Score only these models. One that a configured series covers stays in that series."""
    chosen = []
    for model in models:
        location = _model_location(model, folder)
        wanted = {os.path.realpath(match) for match in matches_of(location)}
        for series in config.series:
            covered = {os.path.realpath(m) for c in series.checkpoints for m in matches_of(c)}
            if wanted and wanted <= covered:
                chosen.append(series.model_copy(update={"checkpoints": [location]}))
                break
        else:
            chosen.append(SeriesConfig(checkpoints=[location]))
    return config.model_copy(update={"series": chosen})


def is_pattern(location: str) -> bool:
    return glob.escape(location) != location and not Path(location).exists()


def matches_of(location: str) -> list[str]:
    """The folders that a glob matches. Anything else stands for itself."""
    if not is_pattern(location):
        return [location]
    paths = map(Path, glob.glob(location, recursive=True))  # noqa: PTH207
    return sorted(str(path) for path in paths if path.is_dir())


def _is_data(path: Path) -> bool:
    """A shell expands `--corpus *.txt`, which leaves the second match in the config's place."""
    return path.is_dir() or (stem(path.name) != path.name and path.suffix != ".json")


def _anchored(series: SeriesConfig, folder: Path) -> SeriesConfig:
    return series.model_copy(
        update={
            "checkpoints": [_model_location(model, folder) for model in series.checkpoints],
            "tokenizer": series.tokenizer and _model_location(series.tokenizer, folder),
        }
    )


def _model_location(model: str, folder: Path) -> str:
    """An absolute path or glob, or else a Hub name."""
    path = _absolute(model, folder)
    if Path(path).exists():
        return path
    if glob.escape(model) != model:
        return _absolute(model, Path(glob.escape(str(folder))))
    # A folder of that name in the working folder must not stand in for the Hub's model.
    return model if _HUB_NAME.fullmatch(model) and not Path(model).exists() else path


def _absolute(path: str, folder: Path) -> str:
    return os.path.normpath(folder / _expanded(path))


def _expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (`~odd` is a name, not an error)


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _updated(section: Any, values: dict[str, Any]) -> Any:
    return section | _given(values) if isinstance(section, dict) else section


def _corpus(entry: Any, values: dict[str, Any]) -> Any:
    """A bare path is a corpus too. A flag for a label replaces the file's way of finding it."""
    entry = {"path": entry} if isinstance(entry, str) else entry
    for options in LABEL_OPTIONS:
        if isinstance(entry, dict) and _given(values).keys() & options:
            entry = {key: value for key, value in entry.items() if key not in options}
    return _updated(entry, values)


def _explain(error: ValidationError) -> str:
    problems = error.errors()
    # A misspelt key is also a missing one, and the spelling is the cause.
    problem = next((p for p in problems if p["type"] == "extra_forbidden"), problems[0])
    where = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return f"unknown key '{where}'"
    if problem["type"] == "missing" and where == "corpora":
        return "no corpus: give --corpus, or `corpora` in a config"
    return f"{where}: {problem['msg'].removeprefix('Value error, ')}"


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for pydantic to type: `no` is Norwegian and `007` is a name."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in rules if tag.endswith((":null", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(
                    problem=f"key '{key.value}' is given twice", problem_mark=key.start_mark
                )
        return super().construct_mapping(node, deep)


def _read_yaml(file: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(file.read_bytes(), _TextLoader)
    except OSError as error:
        raise InputError(f"cannot read the config {file}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; put quotes around a glob that starts with *" if "alias" in str(error) else ""
        raise InputError(f"{file}{line}: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{file} is not UTF-8 text: {str(error).splitlines()[0]}") from None
    except ValueError as error:  # from a tag such as `!!int`
        raise InputError(f"{file}: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{file} holds no settings: expected keys such as `corpora` and `series`")
    return settings
