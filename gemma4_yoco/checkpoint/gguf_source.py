"""A model's tensors in GGUF files, under transformers' names."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jax.tree_util import Partial

from gemma4_yoco.checkpoint.gguf_file import WHAT_WORKS, read_bytes
from gemma4_yoco.checkpoint.gguf_types import TYPES
from gemma4_yoco.checkpoint.inventory import FLOATS, match_tensors, plain_specs
from gemma4_yoco.checkpoint.safetensors_files import DTYPES, Tensor
from gemma4_yoco.errors import CheckpointError
from gemma4_yoco.models.config import AttentionConfig, ModelConfig, StoredFormats
from gemma4_yoco.models.weight_spec import Part

ROPE_FACTORS = "rope_freqs.weight"  # belongs to the config
# An assistant's clusters of tokens. A header does not say how many to score, so all tokens are.
_UNUSED = (ROPE_FACTORS, "masked_embd_centroids.weight", "masked_embd_ordering.weight")
_OUTER_MODULES = {
    **{f"nextn.{side}_projection": f"{side}_projection" for side in ("pre", "post")},
    "token_embd": "embed_tokens",
    "output": "lm_head",
    "output_norm": "norm",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
_LLAMA_MODULES = {
    "attn_norm": "input_layernorm",
    **{f"attn_{side}": f"self_attn.{side}_proj" for side in "qkv"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{side}": f"mlp.{side}_proj" for side in ("gate", "up", "down")},
}
_GEMMA_MODULES = _LLAMA_MODULES | {
    **{f"attn_{side}_norm": f"self_attn.{side}_norm" for side in "qk"},
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm{n}": f"post_feedforward_layernorm{n}" for n in ("", "_1", "_2")},
    "ffn_gate_inp": "router.proj",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_PARAMETERS = {
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
}
_ROTATED = re.compile(r"layers\.\d+\.self_attn\.[qk]_proj\.")


@dataclass(frozen=True)
class GGUFSource:
    config: ModelConfig
    tensors: Mapping[str, Tensor]

    @classmethod
    def match(cls, name: str, config: ModelConfig, listed: Iterable[Tensor]) -> Self:
        """Checks every tensor's name, shape and type, and reads none."""
        weights = [tensor for tensor in listed if tensor.name not in _UNUSED]
        for tensor in weights:
            if tensor.dtype not in (*FLOATS, *TYPES):
                raise CheckpointError(
                    f"{tensor.file}: tensor {tensor.name!r} is {tensor.dtype}, which is not "
                    f"supported; {WHAT_WORKS}"
                )
        specs = plain_specs(config)
        matrices = {
            part.name: {part.name: (part.tensor_shape, (*FLOATS, *TYPES))}
            for spec in specs
            for part in spec.parts
            if part.tensor_shape[1:]
        }
        return cls(config, match_tensors(name, config, specs, weights, matrices, _names(config)))

    @property
    def formats(self) -> StoredFormats:
        packed = ((name, TYPES.get(self.tensors[name].dtype)) for name in sorted(self.tensors))
        return tuple((name, kind.format) for name, kind in packed if kind)

    @property
    def dtypes(self) -> dict[str, str]:
        return {name: DTYPES[x.dtype] for name, x in self.tensors.items() if x.dtype in FLOATS}

    def read_part(self, part: Part) -> np.ndarray:
        tensor = self.tensors[part.name]
        if len(part.shape) == 1:
            return read_bytes(tensor).view(DTYPES[tensor.dtype])[self._rows(part)]
        return read_bytes(tensor, self._rows(part)).view(DTYPES[tensor.dtype])[:, *part.index[1:]]

    def read_levels(self, parts: list[Part]) -> Partial:
        tensor = self.tensors[parts[0].name]
        rows = [read_bytes(tensor, self._rows(part)) for part in parts]
        return Partial(TYPES[tensor.dtype], np.concatenate(rows) if rows[1:] else rows[0])

    def _rows(self, part: Part) -> Any:
        """Where the file has a part's rows. Llama's RoPE pairs are adjacent there."""
        if self.config.family != "llama" or not _ROTATED.match(part.name):
            return part.index[0]
        attention = self.config.layers[0].attention
        assert isinstance(attention, AttentionConfig)
        places = np.arange(part.tensor_shape[0]).reshape(-1, attention.head_dim // 2, 2)
        return places.swapaxes(1, 2).ravel()[part.index[0]]


def _names(config: ModelConfig) -> dict[str, str]:
    """The model's name for each tensor that its file may have."""

    def weights(modules: Mapping[str, str]) -> dict[str, str]:
        return {f"{theirs}.weight": f"{ours}.weight" for theirs, ours in modules.items()}

    is_gemma = config.family == "gemma4"
    in_layer = weights(_GEMMA_MODULES) | _PARAMETERS if is_gemma else weights(_LLAMA_MODULES)
    return weights(_OUTER_MODULES) | {
        f"blk.{layer}.{theirs}": f"layers.{layer}.{ours}"
        for layer in range(len(config.layers))
        for theirs, ours in in_layer.items()
    }
