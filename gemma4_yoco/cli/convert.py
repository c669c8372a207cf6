"""`convert`: write a checkpoint in Orbax's format."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from gemma4_yoco.cli.options import EmbeddingQuantization, ModelName, Quantization, Revision


def convert(
    model: ModelName,
    output: Annotated[Path, typer.Option(help="The folder to write.", metavar="FOLDER")],
    revision: Revision = None,
    quantization: Quantization = None,
    embedding_quantization: EmbeddingQuantization = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier conversion in that folder.")
    ] = False,
) -> None:
    """Write the model as an Orbax checkpoint, with its config and tokenizer."""
    from gemma4_yoco.checkpoint import open_checkpoint
    from gemma4_yoco.checkpoint.convert import convert

    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of features that go unused
    checkpoint = open_checkpoint(
        model,
        revision=revision,
        quantization=quantization,
        embedding_quantization=embedding_quantization,
        progress=True,
    )
    convert(checkpoint, output, overwrite=overwrite)
    print(output, flush=True)
