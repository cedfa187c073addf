"""How `check` judges a series."""

from typing import Annotated

from pydantic import Field

from pplflow.config.base import Settings


class CheckConfig(Settings):
    """By default each slice is held to its own best stretch and its own noise."""

    # A checkpoint to hold every later one to instead.
    baseline: Annotated[str, Field(min_length=1)] | None = None
    # The rise to allow instead: percent of perplexity, or points of accuracy lost.
    tolerance: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
