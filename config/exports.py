"""Lazy package exports, so that importing one light name pulls in no heavy library."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_exports(package: str, modules_by_name: dict[str, str]) -> Callable[[str], Any]:
    """Return a module `__getattr__` that imports each name from its submodule on first use."""

    def load(name: str) -> Any:
        if name not in modules_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules_by_name[name]}"), name)

    return load
