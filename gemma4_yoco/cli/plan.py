"""`plan`: what a model needs of memory, from its config alone."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from gemma4_yoco.cli.options import JsonFlag, MemoryOptions, Role
from gemma4_yoco.cli.output import print_json
from gemma4_yoco.cli.sizes import parse_size

if TYPE_CHECKING:
    from gemma4_yoco.cli.estimate import Estimate


def plan(
    options: MemoryOptions,
    memory: Annotated[
        int | None,
        typer.Option(
            help="Plan for a GPU with this much memory, not for the present device.",
            parser=parse_size,
            metavar="SIZE",
        ),
    ] = None,
    role: Role = None,
    as_json: JsonFlag = False,
) -> None:
    """Size the weights and the KV cache, without loading either."""
    from gemma4_yoco.cli.estimate import estimate

    result = estimate(options, memory, role)
    if as_json:
        print_json(asdict(result))
    else:
        rows = _rows(result)
        width = max(map(len, rows))
        print(*(f"{label:<{width}}  {text}" for label, text in rows.items()), sep="\n", flush=True)


def _rows(result: "Estimate") -> dict[str, str]:
    from gemma4_yoco.runtime.device import format_bytes as size

    dtypes = " and ".join(filter(None, (result.quantization, result.dtype)))
    rows = {"model": result.model, "weights": f"{size(result.weight_bytes)} in {dtypes}"}
    if result.tensor_parallel > 1:
        rows["model"] += f", on each of {result.tensor_parallel} devices"
    if result.role:
        rows["model"] += f", as a {result.role} worker"
    if result.tower_bytes:
        rows["towers"] = f"{size(result.tower_bytes)}, for images and audio"
    for name, group in result.groups.items():
        window = f", for the last {group.window:,} tokens" if group.window else ""
        rows[f"{name} KV"] = f"{size(group.bytes_per_token)} per token{window}"
    if result.state_bytes:
        rows["state"] = f"{size(result.state_bytes)} per sequence"
    cache = size(result.kv_cache_bytes) if result.kv_cache_bytes else "no room beside the weights"
    rows |= {
        "sequence": f"{size(result.sequence_bytes)} at {result.max_model_len:,} tokens",
        "in prefill": f"{size(result.prefill_bytes)}, in chunks of {result.max_batch_tokens:,}",
        "KV cache": cache,
        "sequences": f"{result.sequences:,} fit",
    }
    if result.transfer_bytes is not None:
        rows["hand-over"] = f"{size(result.transfer_bytes)} at {result.max_model_len:,} tokens"
    if result.longest_sequence:
        rows["longest"] = f"{result.longest_sequence:,} tokens"
    if result.advice:
        rows["try"] = ", or ".join(result.advice)
    return rows
