"""Prefect tasks, and the workers that keep a model loaded."""
