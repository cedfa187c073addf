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
