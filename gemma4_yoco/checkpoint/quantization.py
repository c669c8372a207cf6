"""The quantisation that a caller asks for, checked against what the checkpoint holds."""

from dataclasses import dataclass, replace

from gemma4_yoco.errors import SettingError
from gemma4_yoco.models.config import ModelConfig
from gemma4_yoco.models.registry import packed_specs
from gemma4_yoco.models.weight_formats import EMBEDDING_QUANTIZATIONS, QUANTIZATIONS

# For each setting, the formats in which a checkpoint may hold some of those weights already.
_AGREES = {
    "int4": ("int4", "nvfp4"),
    "int8": ("int8",),
    "fp8": ("fp8", "fp8-w8a8", "fp8-block"),
    "fp8-w8a8": ("fp8", "fp8-w8a8"),
}


@dataclass(frozen=True)
class Asked:
    quantization: str | None
    embedding_quantization: str | None

    def __post_init__(self) -> None:
        choices = (QUANTIZATIONS, EMBEDDING_QUANTIZATIONS)
        for (setting, value), known in zip(vars(self).items(), choices, strict=True):
            if value not in (None, *known):
                raise SettingError(
                    f"{setting} must be {', '.join(known)} or unset, not {value!r}; "
                    "a quantised checkpoint loads without it"
                )

    def of(self, name: str, stored: ModelConfig) -> ModelConfig:
        """The config with these settings, each of which must take effect."""
        given = {setting: value for setting, value in vars(self).items() if value}
        config = replace(stored, **given)
        for setting, value in given.items():
            of_tables = setting == "embedding_quantization"
            for spec in packed_specs(stored):
                if (
                    spec.table == of_tables
                    and spec.format
                    and spec.format.name not in _AGREES[value]
                ):
                    raise SettingError(
                        f"{name} holds {spec.parts[0].name} in {spec.format.name} already, and "
                        f"cannot be quantised again to {value}; leave {setting} unset"
                    )
            packed = [spec for spec in packed_specs(config) if spec.table == of_tables]
            if not packed:
                raise SettingError(
                    f"{setting}={value!r} would change nothing in {name}: it needs rows that are "
                    "whole groups of 32, and does not apply to Qwen3.5's embeddings"
                )
            if value == "int4" and any(spec.transposed for spec in packed):
                raise SettingError("gpt-oss's experts take no int4; give its MXFP4 checkpoint")
        return config
