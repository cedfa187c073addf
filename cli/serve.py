"""`pplflow serve`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from pplflow.cli.terminal import visible


def serve(
    config: Annotated[Path, typer.Argument(help="A YAML file. Each run reads it again.")],
    port: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=65535,
            help="For the server that is started if none is configured. Default: 4200, if free.",
        ),
    ] = None,
) -> None:
    """Score new checkpoints on the config's schedule, and any model on demand."""
    from pplflow.config.loading import load_config

    file = Path(os.path.normpath(config.expanduser().absolute()))
    settings = load_config(file)  # a mistake shows before Prefect's slow import

    from pplflow.deployments import serving

    serving.serve(file, settings, port, lambda line: print(visible(line), flush=True))
