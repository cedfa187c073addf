"""What all settings models have in common."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """Immutable, and strict about unknown keys: a typo must never fall back to a default."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)
