"""Paths and URLs, for code that may import nothing heavy."""

import os


def default_store() -> str:
    return os.environ.get("PPLFLOW_STORE") or "pplflow-store"


def is_url(location: str) -> bool:
    return "://" in location
