"""The same model in transformers, to check and time against. Only this needs torch."""

import copy
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from gemma4_yoco.checkpoint import Checkpoint
from gemma4_yoco.checkpoint.stream import blocks
from gemma4_yoco.checkpoint.weights import Weights
from gemma4_yoco.errors import SettingError
from pallas_kernels.quantized import MXFP4, dequantize


def import_peer() -> tuple[Any, Any]:
    """The modules `torch` and `transformers`."""
    try:
        return import_module("torch"), import_module("transformers")
    except ImportError as error:
        raise SettingError(
            f"comparing with transformers needs the packages torch and transformers ({error})"
        ) from None


def transformers_model(checkpoint: Checkpoint, dtype: str, device: str) -> Any:
    """A causal language model with the checkpoint's weights: random, or unpacked, if need be."""
    torch, transformers = import_peer()
    factory = transformers.AutoModelForCausalLM
    packed = checkpoint.config.quantized or checkpoint.config_json.get("quantization_config")
    as_published = not (checkpoint.manifest or checkpoint.merges or checkpoint.gguf or packed)
    if checkpoint.folder is not None and as_published:
        if checkpoint.snapshot is not None:  # its folder pins the commit
            checkpoint.snapshot.fetch_weights(progress=checkpoint.progress)
        model = factory.from_pretrained(checkpoint.folder, dtype=getattr(torch, dtype))
        return model.to(device).eval()

    fields = copy.deepcopy(dict(checkpoint.config_json.get("text_config", checkpoint.config_json)))
    fields["tie_word_embeddings"] = checkpoint.config.tied_head
    fields.pop("quantization_config", None)
    config = transformers.AutoConfig.for_model(**fields)
    with torch.device(device), import_module("transformers.initialization").no_init_weights():
        model = factory.from_config(config, dtype=getattr(torch, dtype))
    model.tie_weights()
    weights = checkpoint.weights()
    for name, place in model.state_dict().items():
        if name == "lm_head.weight" and checkpoint.config.tied_head:
            continue
        for start, values in _unpacked(weights, name.removeprefix("model.")):
            place[start : start + len(values)].copy_(torch.from_dlpack(values.block_until_ready()))
            if place.is_cuda:
                torch.cuda.synchronize()  # before JAX reuses the memory of `values`
    return model.eval()


def _unpacked(weights: Weights, name: str) -> Iterator[tuple[int, Array]]:
    """A tensor as transformers holds it, in blocks of (first row's index, rows)."""
    wide = jnp.dtype(jnp.float32)
    if name not in weights.tensors:
        parts = (weights.tensors[f"{name}_{part}"] for part in MXFP4._fields)
        blocks_and_scales = [weights.fill(part, wide) for part in parts]
        for expert, own in enumerate(zip(*blocks_and_scales, strict=True)):  # all would take GiBs
            yield expert, dequantize(MXFP4(*own), wide).T[None]
        return
    for start, block in blocks(weights.tensors[name]):
        values = weights.fill(block, wide)
        values = dequantize(values, wide) if block.format else values
        yield start, block.finish(values)  # undoes a transposition
