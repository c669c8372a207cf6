"""A model's shape, described the same way for every family."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from gemma4_yoco.models.rope import Rope
from gemma4_yoco.models.weight_spec import WeightFormat
from kv_layout import AnyGroup, Group, StateGroup

# The tensors that a checkpoint holds quantised, in the order of their names.
type StoredFormats = tuple[tuple[str, WeightFormat], ...]


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None  # keys that a query sees, its own included; None for global attention
    rope: Rope
    head_norms: Literal["", "qk", "qkv"] = ""  # V's norm has no weight
    k_is_v: bool = False  # one projection gives both, which then differ by K's norm and RoPE
    biased: bool = False
    sinks: bool = False  # each head has a logit that takes a share of the softmax
    gated: bool = False  # the query's projection also gives a gate for the output

    @property
    def group(self) -> str:
        """The cache group that holds this layer's keys and values."""
        return "global" if self.window is None else "sliding"

    def cache_group(self, layers: int, devices: int) -> Group:
        return Group(
            self.group, layers, max(self.kv_heads // devices, 1), self.head_dim, self.window
        )


@dataclass(frozen=True)
class DeltaConfig:
    """Gated DeltaNet, which keeps a matrix for each head in place of keys and values."""

    heads: int  # of values
    key_heads: int  # and of queries
    key_dim: int
    value_dim: int
    conv_taps: int
    group: ClassVar[str] = "state"

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    def cache_group(self, layers: int, devices: int) -> StateGroup:
        channels, heads = self.channels // devices, self.heads // devices
        sizes = (self.conv_taps, channels, heads, self.key_dim, self.value_dim)
        return StateGroup(self.group, layers, *sizes)


@dataclass(frozen=True)
class LayerConfig:
    attention: AttentionConfig | DeltaConfig
    mlp_size: int  # of the dense MLP; 0 where there are only experts

    @property
    def recurrent(self) -> bool:
        return isinstance(self.attention, DeltaConfig)


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    chosen: int  # for each token
    size: int
    packed: bool = False  # as MXFP4, in the checkpoint and on the device


class AssistantConfig(NamedTuple):
    target_size: int  # the hidden size of the model that it drafts for
    clusters: int  # of the vocabulary; 0 for a plain head
    chosen: int  # clusters whose tokens are scored


@dataclass(frozen=True)
class ModelConfig:
    family: Literal["gemma4", "gpt_oss", "llama", "qwen3_5"]
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerConfig, ...]
    max_positions: int
    norm_eps: float
    tied_head: bool
    shared_layers: int = 0  # the last layers, which read an earlier layer's keys and values
    per_layer_size: int = 0  # width of a per-layer input; 0 without them
    logit_cap: float | None = None
    experts: ExpertsConfig | None = None  # of every layer
    assistant: AssistantConfig | None = None  # set if this model only drafts for another
    norm_offset: float = 0.0  # what the checkpoint leaves out of its norms' weights
    quantization: str | None = None  # asked for, of the layers' matrices
    embedding_quantization: str | None = None  # asked for, of the embeddings and the head
    stored_formats: StoredFormats = ()
    self_decoder_only: bool = False  # a prefill worker's model, which writes KV and gives no logits

    @property
    def quantized(self) -> bool:
        """Whether any weight is in a `WeightFormat`."""
        return bool(self.quantization or self.embedding_quantization or self.stored_formats)

    @property
    def kv_layers(self) -> int:
        """How many layers, from the first, own keys and values."""
        return len(self.layers) - self.shared_layers

    @property
    def self_layers(self) -> range:
        """The layers that run whole on every token. A recurrent one cannot be cut in two."""
        return range(self.kv_layers if self.layers[-1].recurrent else self.kv_layers - 1)

    @property
    def cross_layers(self) -> range:
        """The layers that run on the wanted rows alone, apart from the first one's K and V."""
        return range(self.self_layers.stop, len(self.layers))

    def kv_slot(self, layer: int) -> int:
        """Which layer of its group's pool `layer` reads: its own or, if shared, its donor's."""
        group = self.layers[layer].attention.group
        owners = self.layers[: min(layer + 1, self.kv_layers)]
        return sum(owner.attention.group == group for owner in owners) - 1

    @property
    def cache_groups(self) -> tuple[AnyGroup, ...]:
        return self.device_groups(1)

    def device_groups(self, devices: int) -> tuple[AnyGroup, ...]:
        """The cache groups that each device has when the model is split over `devices`."""
        owners = [layer.attention for layer in self.layers[: self.kv_layers]]
        return tuple(
            kind.cache_group(owners.count(kind), devices) for kind in dict.fromkeys(owners)
        )
