"""Schedules and Prefect deployments."""
