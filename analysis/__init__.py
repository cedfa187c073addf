"""Comparisons, verdicts, explanations and the report."""
