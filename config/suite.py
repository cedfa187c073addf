"""A suite: what to score, on which text, how, and when. Flags and YAML both fill this model."""

from collections import Counter
from datetime import datetime
from typing import Annotated, Self
from urllib.parse import urlsplit
from zoneinfo import available_timezones

from cronsim import CronSim, CronSimError
from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    StringConstraints,
    field_serializer,
    field_validator,
    model_validator,
)

from pplflow.config.base import Settings
from pplflow.config.check import CheckConfig
from pplflow.config.choices import DTypeName, ProtocolName
from pplflow.config.corpus import CorpusConfig
from pplflow.config.locations import default_store, is_url

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
OneOrMore = Annotated[
    list[Name],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Field(min_length=1),
]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class SeriesConfig(Settings):
    checkpoints: OneOrMore  # Hub names, folders or globs
    name: Name | None = None
    tokenizer: Name | None = None
    max_age_hours: Positive | None = None


class ScoringConfig(Settings):
    protocol: ProtocolName = "sliding"
    window: PositiveInt | None = None
    stride: PositiveInt | None = None
    devices: OneOrMore = ["auto"]  # noqa: RUF012
    cluster: Name | None = None  # the address of a Dask scheduler
    dtype: DTypeName | None = None
    temperature: Positive = 1.0
    sample: PositiveInt | None = None
    batch_tokens: PositiveInt | None = None
    trust_remote_code: bool = False

    @model_validator(mode="after")
    def _one_device_per_cluster_worker(self) -> Self:
        if self.cluster and len(self.devices) > 1:
            raise ValueError("a cluster takes one device, for every worker: start a worker per GPU")
        return self

    @model_validator(mode="after")
    def _stride_fits(self) -> Self:
        if self.window and self.stride and self.stride > self.window:
            raise ValueError(
                f"stride {self.stride} is above the window of {self.window}, which would skip text"
            )
        return self


class ScheduleConfig(Settings):
    cron: Name = "0 2 * * *"
    timezone: Name = "UTC"

    @field_validator("cron")
    @classmethod
    def _is_cron(cls, cron: str) -> str:
        if cron not in ("@hourly", "@daily", "@weekly", "@monthly"):
            fields = cron.split()
            try:
                # Prefect takes seconds as a sixth field, and cronsim as the first.
                CronSim(" ".join(fields[5:] + fields[:5]), datetime.now())
            except CronSimError as error:
                raise ValueError(
                    f"{cron!r} is no cron schedule ({str(error).lower()}): "
                    "give minute, hour, day, month and weekday, as in '0 2 * * *'"
                ) from None
        return cron

    @field_validator("timezone")
    @classmethod
    def _is_time_zone(cls, timezone: str) -> str:
        if timezone not in available_timezones():
            raise ValueError(f"unknown time zone {timezone!r}: give a name such as Europe/Berlin")
        return timezone


class Config(Settings):
    name: Name | None = None
    store: Name = Field(default_factory=default_store, validate_default=True)
    corpora: list[CorpusConfig] = Field(min_length=1)
    series: list[SeriesConfig] = Field(default_factory=list)
    scoring: ScoringConfig = ScoringConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    report: Name | None = None  # where the nightly flow writes it
    check: CheckConfig = CheckConfig()

    @property
    def suite(self) -> str:
        return self.name or "+".join(sorted(corpus.label for corpus in self.corpora))

    @field_validator("store")
    @classmethod
    def _holds_no_credentials(cls, store: str) -> str:
        if is_url(store) and (urlsplit(store).password or urlsplit(store).query):
            raise ValueError("give credentials in the environment, not in the URL")
        return store

    @field_validator("corpora")
    @classmethod
    def _names_differ(cls, corpora: list[CorpusConfig]) -> list[CorpusConfig]:
        for label, count in Counter(corpus.label for corpus in corpora).items():
            if count > 1:
                raise ValueError(
                    f"{count} corpora are called '{label}': name each in a config, or make them "
                    "one with a quoted glob"
                )
        return corpora

    @field_serializer("corpora", when_used="json")
    def _without_credentials(self, corpora: list[CorpusConfig]) -> list[str]:
        # Prefect records a flow's parameters as JSON, and a signed URL is a credential.
        return [corpus.origin for corpus in corpora]
