"""Prefect flows."""

import os
from typing import TYPE_CHECKING

from pplflow.config.exports import lazy_exports

if TYPE_CHECKING:
    from pplflow.flows.evaluation import evaluate

# Prefect and `datasets` report usage unless told not to. Child processes inherit this.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
# Prefect's own 20 s is too short on a busy machine.
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "180")

__all__ = ["evaluate"]
__getattr__ = lazy_exports(__name__, {"evaluate": "evaluation"})
