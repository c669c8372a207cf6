"""Qwen3.5's dense text models: gated delta layers, with gated attention in every fourth."""

from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.decoder import Decoder
from gemma4_yoco.models.layers.attention import Attention
from gemma4_yoco.models.layers.delta import GatedDeltaNet
from gemma4_yoco.models.layers.vocabulary import Vocabulary
from gemma4_yoco.models.llama import LlamaLayer


class Qwen(Decoder):
    def __init__(self, config: ModelConfig) -> None:
        layers = [
            LlamaLayer(
                config, i, GatedDeltaNet(config, i) if own.recurrent else Attention(config, i)
            )
            for i, own in enumerate(config.layers)
        ]
        super().__init__(config, Vocabulary(config), layers)
