"""Paths and URLs, for code that may import nothing heavy."""

import os
from pathlib import Path


def default_store() -> str:
    return os.environ.get("PPLFLOW_STORE") or "pplflow-store"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pplflow")


def is_url(location: str) -> bool:
    return "://" in location
