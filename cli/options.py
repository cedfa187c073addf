"""Options that several commands share."""

from typing import Annotated

import typer

StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="DIR",
        help="A folder or an object-store URL. Default: $PPLFLOW_STORE, then ./pplflow-store.",
    ),
]
CorpusOption = Annotated[
    list[str] | None, typer.Option(help="A file, a folder, a URL or a quoted glob. Repeats.")
]
TextFieldOption = Annotated[str | None, typer.Option(help="The field that holds the text.")]
UnitOption = Annotated[
    str | None, typer.Option(help="A document of a text file: file, line or paragraph.")
]
EncodingOption = Annotated[str | None, typer.Option(help="Of the corpus files. Default: utf-8.")]
FormatOption = Annotated[
    str | None, typer.Option(help="json, parquet, csv, tsv or text. Default: by file name.")
]
QuotedOption = Annotated[
    bool | None, typer.Option(help="Whether double quotes in a table enclose cells.")
]
