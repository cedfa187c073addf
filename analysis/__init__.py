"""Comparisons, verdicts, explanations and the report."""

from typing import TYPE_CHECKING

from pplflow.config.exports import lazy_exports

if TYPE_CHECKING:
    from pplflow.analysis.check import check_store, exit_status
    from pplflow.analysis.compare import compare_checkpoints
    from pplflow.analysis.explain import explain_slices
    from pplflow.analysis.recording import record_verdicts

__all__ = ["check_store", "compare_checkpoints", "exit_status", "explain_slices", "record_verdicts"]
__getattr__ = lazy_exports(
    __name__,
    {
        "check_store": "check",
        "exit_status": "check",
        "compare_checkpoints": "compare",
        "explain_slices": "explain",
        "record_verdicts": "recording",
    },
)
