"""`pplflow ngram`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from pplflow.cli.options import (
    CorpusOption,
    EncodingOption,
    FormatOption,
    QuotedOption,
    TextFieldOption,
    UnitOption,
)

log = logging.getLogger(__name__)


def ngram(
    *,
    corpus: CorpusOption = None,
    tokenizer: Annotated[str, Option(help="A Hub name or a folder.")],
    output: Annotated[Path, Option(help="The folder to save it in, for `--model`.")],
    order: Annotated[int, Option(min=1, max=3, help="Tokens in an n-gram.")] = 3,
    text_field: TextFieldOption = None,
    unit: UnitOption = None,
    encoding: EncodingOption = None,
    format: FormatOption = None,
    quoted: QuotedOption = None,
) -> None:
    """Fit an n-gram baseline, to be scored like any checkpoint."""
    from pplflow.config.loading import Flags, load_config
    from pplflow.tasks.baseline import fit_baseline

    settings = {
        "text_field": text_field,
        "unit": unit,
        "encoding": encoding,
        "format": format,
        "quoted": quoted,
    }
    config = load_config(None, Flags(corpora=corpus or (), corpus_settings=settings))
    fit_baseline(config.corpora, tokenizer, output, order)
    log.info("saved the baseline in %s", output)
