"""The store: its paths, schemas and commits, and the SQL views over it."""

from typing import TYPE_CHECKING

from pplflow.config.exports import lazy_exports

if TYPE_CHECKING:
    from pplflow.storage.connection import connect

__all__ = ["connect"]
__getattr__ = lazy_exports(__name__, {"connect": "connection"})
