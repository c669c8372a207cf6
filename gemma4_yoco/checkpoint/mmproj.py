"""A GGUF model's towers, which llama.cpp's converter writes to an `mmproj` file beside it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from jaxtyping import Float32

from gemma4_yoco.checkpoint.gguf_file import Header, read_floats, read_header
from gemma4_yoco.checkpoint.gguf_model import GGUFModel, header_of
from gemma4_yoco.checkpoint.safetensors_files import Tensor
from gemma4_yoco.errors import CheckpointError

_PRECISIONS = ("bf16", "f32", "f16", "q8_0")  # the first that is there is read
_NOT_THE_MODELS = re.compile(r"mmproj|\bmodel\b|b?f\d\d|q8_0|\.gguf$|[-_.]")  # of a file's name
_POOL = 3  # which the file leaves out

_BOTH = {"mm.input_projection": "embed_vision.embedding_projection"}
_BOTH |= {"mm.a.input_projection": "embed_audio.embedding_projection"}
_UNIFIED = _BOTH | {
    "v.patch_norm.1": "vision_embedder.patch_ln1",
    "v.patch_embd": "vision_embedder.patch_dense",
    "v.patch_norm.2": "vision_embedder.patch_ln2",
    "v.position_embd.weight": "vision_embedder.pos_embedding",
    "v.patch_norm.3": "vision_embedder.pos_norm",
}
_SUBSAMPLE = "audio_tower.subsample_conv_projection"
_TOWERS = _BOTH | {
    "v.patch_embd": "vision_tower.patch_embedder.input_proj",
    "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
    **{f"v.std_{part}": f"vision_tower.std_{part}" for part in ("bias", "scale")},
    **{f"a.conv1d.{i}": f"{_SUBSAMPLE}.layer{i}.conv" for i in (0, 1)},
    **{f"a.conv1d.{i}.norm": f"{_SUBSAMPLE}.layer{i}.norm" for i in (0, 1)},
    "a.input_projection": f"{_SUBSAMPLE}.input_proj_linear",
    "a.pre_encode.out": "audio_tower.output_proj",
}
# A name that ends in ".linear" is a clipped matmul's, whose bounds are beside that module.
_QKV = {f"attn_{side}": f"self_attn.{side}_proj.linear" for side in "qkv"}
_VIT_LAYER = _QKV | {
    "ln1": "input_layernorm",
    **{f"attn_{side}_norm": f"self_attn.{side}_norm" for side in "qk"},
    "attn_out": "self_attn.o_proj.linear",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    **{f"ffn_{side}": f"mlp.{side}_proj.linear" for side in ("gate", "up", "down")},
    "ffn_post_norm": "post_feedforward_layernorm",
}
_FEED_FORWARD = {"norm": "pre_layer_norm", "up": "ffw_layer_1.linear"}
_FEED_FORWARD |= {"down": "ffw_layer_2.linear", "post_norm": "post_layer_norm"}
_CONFORMER_LAYER = _QKV | {
    **{f"ffn_{theirs}": f"feed_forward1.{ours}" for theirs, ours in _FEED_FORWARD.items()},
    **{f"ffn_{theirs}_1": f"feed_forward2.{ours}" for theirs, ours in _FEED_FORWARD.items()},
    "attn_pre_norm": "norm_pre_attn",
    "attn_k_rel": "self_attn.relative_k_proj",
    "per_dim_scale.weight": "self_attn.per_dim_scale",
    "attn_out": "self_attn.post.linear",
    "attn_post_norm": "norm_post_attn",
    "conv_norm": "lconv1d.pre_layer_norm",
    "conv_pw1": "lconv1d.linear_start.linear",
    "conv_dw": "lconv1d.depthwise_conv1d",
    "norm_conv": "lconv1d.conv_norm",
    "conv_pw2": "lconv1d.linear_end.linear",
    "ln2": "norm_out",
}
_LAYERS = {"v": ("vision_tower.encoder", _VIT_LAYER), "a": ("audio_tower", _CONFORMER_LAYER)}


@dataclass(frozen=True)
class Mmproj:
    model: GGUFModel
    name: str  # of the file, in the model's folder or repository
    header: Header

    @classmethod
    def beside(cls, model: GGUFModel) -> Self:
        """Reads its header alone. It raises if no file, or more than one, may be this model's."""
        local = (file.name for file in model.root.glob("*.gguf"))
        name = _choose(model.names[0], [*(model.snapshot.names() if model.snapshot else local)])
        return cls(model, name, header_of(model.root, name, model.snapshot))

    @property
    def unified(self) -> bool:
        return self.header.metadata.get("clip.vision.projector_type") == "gemma4uv"

    def config(self, text_size: int) -> dict[str, Any]:
        """The towers' part of config.json. What the shapes don't show is as published."""
        metadata = self.header.metadata
        metadata.require("clip.vision.projector_type", "gemma4v", "gemma4uv")
        metadata.require("clip.audio.projector_type", "gemma4ua" if self.unified else "gemma4a")
        if self._shape("mm.input_projection.weight", 2)[0] != text_size:
            raise CheckpointError(f"{metadata.file} is for a model of another size")
        if self.unified:
            config = {"model_type": "gemma4_unified", "vision_config": self._pixels()}
        else:
            config = {"model_type": "gemma4", "vision_config": self._vit()}
        if metadata.has("clip.audio.projector_type"):
            config["audio_config"] = {} if self.unified else self._conformer()
        return config

    def tensors(self, *, progress: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Downloads the file. Gives each tensor as `read` will, and as it is stored."""
        if self.model.snapshot is not None:
            self.model.snapshot.fetch_weights(progress=progress, files=[self.name])
        for stored in read_header(self.model.root / self.name).tensors.values():
            name = self._renamed(stored.name)
            shape = _restored(name, np.broadcast_to(np.float32(1), stored.shape)).shape
            yield replace(stored, name=name, dtype="F32", shape=shape), stored

    def read(self, stored: Tensor) -> Float32[np.ndarray, "..."]:
        return _restored(self._renamed(stored.name), read_floats(stored))

    def _renamed(self, name: str) -> str:
        """An unknown name stays within its tower, and is then refused."""
        prefix, modules = "", _UNIFIED if self.unified else _TOWERS
        if layer := re.fullmatch(r"([va])\.blk\.(\d+)\.(.*)", name):
            tower, modules = _LAYERS[layer[1]]
            prefix, name = f"{tower}.layers.{layer[2]}.", layer[3]
        module, _, kind = name.rpartition(".")
        if name in modules:
            return prefix + modules[name]
        if module not in modules:
            tower = "audio_tower." if name.startswith(("a.", "mm.a.")) else "vision_tower."
            return (prefix or tower) + name
        ours = modules[module] if kind == "weight" else modules[module].removesuffix(".linear")
        return f"{prefix}{ours}.{kind}"

    def _vit(self) -> dict[str, Any]:
        hidden, _, patch, _ = self._shape("v.patch_embd.weight", 4)
        [dim] = self._shape("v.blk.0.attn_q_norm.weight", 1)
        heads = self._shape("v.blk.0.attn_q.weight", 2)[0] // dim
        return {
            "hidden_size": hidden,
            "intermediate_size": self._shape("v.blk.0.ffn_up.weight", 2)[0],
            "num_hidden_layers": self.header.metadata.integer("clip.vision.block_count"),
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "head_dim": dim,
            "patch_size": patch,
            "position_embedding_size": self._shape("v.position_embd.weight", 3)[1],
            "use_clipped_linears": "v.blk.0.attn_q.input_max" in self.header.tensors,
            "standardize": "v.std_bias" in self.header.tensors,
        }

    def _pixels(self) -> dict[str, Any]:
        hidden, pixels = self._shape("v.patch_embd.weight", 2)
        return {
            "mm_embed_dim": hidden,
            "output_proj_dims": hidden,
            "patch_size": math.isqrt(pixels // 3) // _POOL,
            "mm_posemb_size": self._shape("v.position_embd.weight", 3)[1],
        }

    def _conformer(self) -> dict[str, Any]:
        output, hidden = self._shape("a.pre_encode.out.weight", 2)
        return {
            "hidden_size": hidden,
            "output_proj_dims": output,
            "num_hidden_layers": self.header.metadata.integer("clip.audio.block_count"),
            "num_attention_heads": hidden // self._shape("a.blk.0.per_dim_scale.weight", 1)[0],
            "subsampling_conv_channels": list(self._shape("a.conv1d.1.weight", 4)[1::-1]),
            "conv_kernel_size": self._shape("a.blk.0.conv_dw.weight", 2)[1],
            "use_clipped_linears": "a.blk.0.attn_q.input_max" in self.header.tensors,
        }

    def _shape(self, name: str, axes: int) -> tuple[int, ...]:
        if (tensor := self.header.tensors.get(name)) is None or len(tensor.shape) != axes:
            file = self.header.metadata.file
            raise CheckpointError(f"{file}: tensor {name!r} is missing, or has not {axes} axes")
        return tensor.shape


def _choose(model: str, names: list[str]) -> str:
    """A file's name is "mmproj" and a precision, and perhaps the model's name or a part of it."""

    def stem(name: str) -> str:
        return _NOT_THE_MODELS.sub("", name.rpartition("/")[2].lower())

    def rank(name: str) -> int:
        return next((i for i, p in enumerate(_PRECISIONS) if p in name.lower()), len(_PRECISIONS))

    found = [name for name in names if "mmproj" in name.lower() and name.endswith(".gguf")]
    if not found:
        raise CheckpointError(f"there is no mmproj file beside {model}")
    if len(set(map(stem, found))) == 1:
        return min(found, key=rank)
    if not (own := [name for name in found if stem(name) in stem(model)]):
        raise CheckpointError(f"none of the mmproj files beside {model} has its name")
    return min(own, key=lambda name: (-len(stem(name)), rank(name)))


def _restored(name: str, x: Float32[np.ndarray, "..."]) -> Float32[np.ndarray, "..."]:
    """Undoes what the converter does to a tensor, by its name in transformers."""
    if name.endswith("per_dim_scale"):  # which is stored after its softplus
        return x + np.log(-np.expm1(-x))
    if name.endswith("depthwise_conv1d.weight"):
        return x[:, None]
    if name.endswith("pos_embedding"):
        return x.swapaxes(0, 1)
    # There, a patch's channels come before its pixels.
    if name.endswith("patch_embedder.input_proj.weight"):
        return np.moveaxis(x, 1, -1).reshape(len(x), -1)
    if (name.endswith("patch_dense.weight") or ".patch_ln1." in name) and x.shape[-1] % 3 == 0:
        return x.reshape(*x.shape[:-1], 3, -1).swapaxes(-1, -2).reshape(x.shape)
    return x
