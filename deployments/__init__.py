"""Schedules and deployments."""

# Before any module here imports Prefect: this switches its telemetry off.
import pplflow.flows  # noqa: F401
