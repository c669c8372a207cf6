"""The same model in transformers, to check and time against. Only this needs torch."""

import copy
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gemma4_yoco.checkpoint import Checkpoint
from gemma4_yoco.checkpoint.stream import blocks
from gemma4_yoco.checkpoint.towers import Towers, usual_name
from gemma4_yoco.checkpoint.weights import Weights
from gemma4_yoco.errors import SettingError
from gemma4_yoco.media.config import MEL_BINS, ConformerConfig, PixelsConfig, ViTConfig
from gemma4_yoco.media.item import Item, MediaSpan
from gemma4_yoco.models.towers.tower import tower_specs
from pallas_kernels.quantized import MXFP4, dequantize

_INPUT_NAMES = {  # in the order of their `mm_token_type_ids`
    "image": ("pixel_values", "image_position_ids"),
    "video": ("pixel_values_videos", "video_position_ids"),
    "audio": ("input_features", "input_features_mask"),
}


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


def with_towers(text: Any, towers: Towers) -> Any:
    """The whole model around a text model from `transformers_model`, unless that is whole."""
    torch, transformers = import_peer()
    if hasattr(text.model, "language_model"):
        return text
    assert towers.config is not None
    fields = copy.deepcopy(dict(towers.config_json)) | {"text_config": text.config.to_dict()}
    fields.pop("quantization_config", None)
    two_way = "vision" if towers.config.two_way else None
    text.config.use_bidirectional_attention = fields["text_config"][
        "use_bidirectional_attention"
    ] = two_way
    config = transformers.AutoConfig.for_model(**fields)
    # The text model that this makes is dropped, so it is made small.
    least = towers.config.pad_id + 1
    config.text_config.vocab_size = config.text_config.vocab_size_per_layer_input = least
    config.text_config.intermediate_size = config.text_config.moe_intermediate_size = 8
    with torch.device(text.device), import_module("transformers.initialization").no_init_weights():
        model = transformers.AutoModelForMultimodalLM.from_config(config, dtype=text.dtype)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    model.config.text_config = text.config
    places = {usual_name(name): place for name, place in model.state_dict().items()}
    for tower in filter(None, (towers.config.vision, towers.config.audio)):
        weights = towers.load(tower, jnp.dtype(jnp.float32)).weights
        for spec, weight in zip(tower_specs(tower), weights, strict=True):
            for part, values in zip(
                spec.parts, np.split(np.array(weight), len(spec.parts)), strict=True
            ):
                places[part.name].copy_(torch.from_numpy(values).view_as(places[part.name]))
    return model.eval()


def transformers_inputs(model: Any, length: int, media: Sequence[MediaSpan]) -> dict[str, Any]:
    """What the model takes beside a prompt's `length` ids, from the same pixels and samples."""
    if not media:
        return {}
    torch, _ = import_peer()
    types, by_names = np.zeros((1, length), np.int64), dict[tuple[str, str], list[Any]]()
    for span in media:
        names = _INPUT_NAMES[span.modality]
        by_names.setdefault(names, []).append(_as_processed(span.item))
        types[0, span.start : span.stop] = 1 + list(_INPUT_NAMES).index(span.modality)
    arrays = {"mm_token_type_ids": types}
    for names, items in by_names.items():
        for name, each in zip(names, zip(*items, strict=True), strict=True):
            longest, fill = max(map(len, each)), -1 if name.endswith("ids") else 0
            stacked = np.full((len(each), longest, *each[0].shape[1:]), fill, each[0].dtype)
            for row, own in zip(stacked, each, strict=True):
                row[: len(own)] = own
            arrays[name] = stacked[None] if "video" in name else stacked
    inputs = {name: torch.from_numpy(x).to(model.device) for name, x in arrays.items()}
    # The masks of `generate`. 12B's `forward` alone would make its global layers two-way too.
    blank = torch.zeros(1, length, 1, dtype=model.dtype, device=model.device)
    types = inputs["mm_token_type_ids"]
    masks = model.create_masks_for_generate(model.config, blank, None, None, None, types)
    return inputs | {"attention_mask": masks}


def _as_processed(item: Item) -> tuple[np.ndarray, np.ndarray]:
    """An image's patches and their places, or a clip's features and their mask."""
    if isinstance(tower := item.tower, ViTConfig | PixelsConfig):
        pool = tower.pool if isinstance(tower, ViTConfig) else 1
        size = tower.block_size // pool
        grid = item.rows.reshape(-1, item.extent, pool, size, pool, 3 * size)
        patches = grid.transpose(0, 2, 1, 4, 3, 5).reshape(-1, 3 * size**2)
        places = np.stack(np.divmod(np.arange(len(patches)), item.extent * pool)[::-1], axis=1)
        return patches.astype(np.float32) / 255, places
    is_mels = isinstance(tower, ConformerConfig)
    features = item.rows.reshape(-1, MEL_BINS)[: item.extent] if is_mels else item.rows
    return features, np.ones(len(features), bool)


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
