"""`pplflow run`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from pplflow.cli.options import (
    CorpusOption,
    EncodingOption,
    FormatOption,
    QuotedOption,
    StoreOption,
    TextFieldOption,
    UnitOption,
)
from pplflow.cli.tables import print_table
from pplflow.config.choices import DTypeName, ProtocolName

if TYPE_CHECKING:
    from pplflow.tasks.survey import Standing


def run(
    config: Annotated[Path | None, typer.Argument(help="A YAML file. Flags win over it.")] = None,
    *,
    model: Annotated[
        list[str] | None, Option(help="A Hub name, a folder or a quoted glob. Repeats.")
    ] = None,
    corpus: CorpusOption = None,
    store: StoreOption = None,
    series: Annotated[str | None, Option(help="Name the series of these models.")] = None,
    suite: Annotated[str | None, Option(help="Name the suite of these corpora.")] = None,
    tokenizer: Annotated[str | None, Option(help="Use this one, not each model's own.")] = None,
    text_field: TextFieldOption = None,
    language_field: Annotated[str | None, Option(help="The field of the language.")] = None,
    domain_field: Annotated[str | None, Option(help="The field of the domain.")] = None,
    unit: UnitOption = None,
    encoding: EncodingOption = None,
    format: FormatOption = None,
    quoted: QuotedOption = None,
    completion: Annotated[
        str | None, Option(help="last-word: score only the last word of each text.")
    ] = None,
    protocol: Annotated[ProtocolName | None, Option(help="Default: sliding.")] = None,
    window: Annotated[int | None, Option(help="Default: the model's limit, up to 2048.")] = None,
    stride: Annotated[int | None, Option(help="Default: half the window.")] = None,
    device: Annotated[
        list[str] | None, Option(help="cpu, cuda:N, or split over all GPUs. One worker each.")
    ] = None,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Score on this Dask scheduler's workers.")
    ] = None,
    dtype: Annotated[
        DTypeName | None, Option(help="Default: float32 on the CPU, as saved on a GPU.")
    ] = None,
    temperature: Annotated[float | None, Option(help="Divides the logits.")] = None,
    sample: Annotated[int | None, Option(help="Score this many documents per slice.")] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the code that comes with a model.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List what would be scored.")] = False,
) -> None:
    """Score checkpoints on corpora and keep every token's loss in the store."""
    from pplflow.config.loading import Flags, load_config
    from pplflow.flows.launch import launch, rehearse
    from pplflow.tasks.survey import CheckpointsFailedError

    flags = Flags(
        models=model or (),
        corpora=corpus or (),
        store=store,
        suite=suite,
        series=series,
        tokenizer=tokenizer,
        corpus_settings={
            "text_field": text_field,
            "language_field": language_field,
            "domain_field": domain_field,
            "unit": unit,
            "encoding": encoding,
            "format": format,
            "quoted": quoted,
            "completion": completion,
        },
        scoring_settings={
            "protocol": protocol,
            "window": window,
            "stride": stride,
            "devices": device or None,
            "cluster": cluster,
            "dtype": dtype,
            "temperature": temperature,
            "sample": sample,
            "trust_remote_code": trust_remote_code or None,
        },
    )
    settings = load_config(config, flags)
    if dry_run:
        rows = [
            (s.candidate.series, s.name, s.candidate.step, s.status) for s in rehearse(settings)
        ]
        print_table(["series", "checkpoint", "step", "status"], rows)
        return
    try:
        _print_results(settings.store, launch(settings))
    except CheckpointsFailedError as failure:
        _print_results(settings.store, failure.standings)
        raise


def _print_results(store: str, standings: Sequence["Standing"]) -> None:
    from pplflow.analysis.results import result_tables

    for table in result_tables(store, [s.evaluation for s in standings if s.evaluation]):
        rows = table.as_text()
        print_table(list(rows[0]), [list(row.values()) for row in rows], table.title)
