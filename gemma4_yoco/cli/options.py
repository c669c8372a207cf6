"""The options that commands share. A command takes a group by naming it as a parameter's type."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from gemma4_yoco.cli.sizes import parse_size
from gemma4_yoco.errors import SettingError
from gemma4_yoco.sampling.params import SamplingParams

if TYPE_CHECKING:
    from gemma4_yoco.engine.config import EngineConfig
    from gemma4_yoco.engine.inputs import InputProcessor
    from gemma4_yoco.llm import LLM


def _option(about: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=about, **settings)


ModelName = Annotated[
    str,
    _option(
        "A hub id[:GGUF type], a folder, a GGUF file or random:<preset>.", "--model", "--model-path"
    ),
]
Revision = Annotated[str | None, _option("A branch, tag or commit of the hub id.")]
Role = Annotated[
    Literal["prefill", "decode"] | None,
    _option(
        "prefill or decode: a worker that does that part of each request.",
        "--role",
        "--disaggregation-mode",
        metavar="ROLE",
    ),
]
Quantization = Annotated[
    str | None, _option("int4, fp8 or fp8-w8a8, for the layers of an unquantised checkpoint.")
]
EmbeddingQuantization = Annotated[
    str | None, _option("int8 or int4, for the embeddings, the per-layer table and the head.")
]


@dataclass(frozen=True)
class MemoryOptions:
    """The arguments of `LLM` that decide what a sequence costs, under SGLang's spellings too."""

    model: ModelName
    revision: Revision = None
    dtype: Annotated[str, _option("auto, bfloat16 or float32.")] = "auto"
    quantization: Quantization = None
    embedding_quantization: EmbeddingQuantization = None
    tensor_parallel: Annotated[
        int, _option("Devices to split the model over.", "--tensor-parallel", "--tp-size")
    ] = 1
    kv_layout: Annotated[
        Literal["page-major", "layer-major"] | None,
        _option("page-major or layer-major.", show_default="page-major", metavar="LAYOUT"),
    ] = None
    page_major: Annotated[
        bool, _option("Same as --kv-layout page-major.", "--enable-page-major-kv-layout")
    ] = False
    kv_dtype: Annotated[str | None, _option("fp8 nearly halves the KV cache.")] = None
    page_size: Annotated[int, _option("Tokens in a page: a power of two up to 256.")] = 16
    max_model_len: Annotated[int | None, _option("Most tokens in a sequence.", min=1)] = None
    max_batch_tokens: Annotated[
        int | None, _option("Most tokens in a step; longer prompts are chunked.", min=1)
    ] = None
    kv_cache_bytes: Annotated[
        int | None,
        _option("Size of the KV pools, such as 1GiB or 512MB.", parser=parse_size, metavar="SIZE"),
    ] = None
    gpu_memory_utilization: Annotated[
        float | None, _option("The share of a GPU's memory to use.", show_default="0.9")
    ] = None
    language_model_only: Annotated[
        bool, _option("Refuse images and audio, and keep no memory for their towers.")
    ] = False
    limit_mm_per_prompt: Annotated[
        Any,
        _option(
            'The most items in a prompt, such as {"image": 4, "audio": 0}.',
            parser=json.loads,
            metavar="JSON",
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.page_major and self.kv_layout == "layer-major":
            raise SettingError("--enable-page-major-kv-layout contradicts --kv-layout layer-major")

    def arguments(self) -> dict[str, Any]:
        """Keywords for `LLM`."""
        arguments = asdict(self) | {"kv_layout": self.kv_layout or "page-major"}
        del arguments["page_major"]
        return arguments


@dataclass(frozen=True)
class EngineOptions(MemoryOptions):
    """All the arguments of `LLM`."""

    max_num_seqs: Annotated[int | None, _option("Most sequences at once.", min=1)] = None
    fast_prefill: Annotated[
        bool,
        _option(
            "Run KV-sharing layers on the wanted tokens alone.",
            "--fast-prefill/--no-fast-prefill",
            "--kv-sharing-fast-prefill/--no-kv-sharing-fast-prefill",
        ),
    ] = True
    attention: Annotated[str, _option("auto, mosaic, mosaic-sm80 or xla.")] = "auto"
    prefix_cache: Annotated[bool, _option("Reuse the pages of prompts that start alike.")] = True
    host_cache_bytes: Annotated[
        int, _option("Pinned host memory for evicted pages.", parser=parse_size, metavar="SIZE")
    ] = 0
    draft: Annotated[str | None, _option("An assistant checkpoint, or ngram.")] = None
    num_draft_tokens: Annotated[int, _option("Tokens to draft in a step.")] = 4
    chat_template: Annotated[
        str | None, _option("A file or Jinja text, in place of the checkpoint's template.")
    ] = None
    default_chat_template_kwargs: Annotated[
        Any, _option("Template variables, as a JSON object.", parser=json.loads, metavar="JSON")
    ] = None
    override_generation_config: Annotated[
        Any, _option("Sampling defaults, as a JSON object.", parser=json.loads, metavar="JSON")
    ] = None
    lora_modules: Annotated[
        Any,
        _option(
            "For serve: adapters that requests pick by name.",
            parser=json.loads,
            metavar="NAME=PATH...",
        ),
    ] = None
    mm_processor_kwargs: Annotated[
        Any,
        _option(
            'The tokens of an image, such as {"max_soft_tokens": 1120}.',
            parser=json.loads,
            metavar="JSON",
        ),
    ] = None
    allowed_media_domains: Annotated[
        str | None, _option("Hosts to fetch images and audio from.", metavar="HOST...")
    ] = None
    allowed_local_media_path: Annotated[
        str | None, _option("The only folder to read images and audio from.", metavar="FOLDER")
    ] = None

    @cached_property
    def config(self) -> "EngineConfig":
        return self._resolve(None)

    @cached_property
    def inputs(self) -> "InputProcessor":
        """Checks prompts before any weight loads, which can take minutes."""
        from gemma4_yoco.engine.inputs import InputProcessor

        return InputProcessor.of(self.config)

    def load(self) -> "LLM":
        from gemma4_yoco.llm import LLM

        return LLM.of(self.config, self.inputs)

    def load_for(self, role: Role) -> "LLM":
        from gemma4_yoco.engine.inputs import InputProcessor
        from gemma4_yoco.llm import LLM

        return LLM.of(config := self._resolve(role), InputProcessor.of(config))

    def _resolve(self, role: Role) -> "EngineConfig":
        from gemma4_yoco.engine.config import EngineArgs, resolve

        return resolve(EngineArgs(**self.arguments(), progress=True), role=role)


@dataclass(frozen=True)
class SamplingOptions:
    """The fields of `SamplingParams`."""

    max_tokens: Annotated[int, _option("Most tokens to generate.")] = SamplingParams.max_tokens
    temperature: Annotated[
        float | None, _option("0 takes the likeliest token.", show_default="the checkpoint's")
    ] = None
    top_k: Annotated[
        int | None, _option("Keep the k likeliest; 0 is off.", show_default="the checkpoint's")
    ] = None
    top_p: Annotated[
        float | None, _option("Keep this much probability.", show_default="the checkpoint's")
    ] = None
    min_p: Annotated[
        float | None,
        _option(
            "Keep tokens at least this share of the likeliest.", show_default="the checkpoint's"
        ),
    ] = None
    presence_penalty: Annotated[float, _option("Off the logit of a token already generated.")] = 0
    frequency_penalty: Annotated[float, _option("The same, for each time that it was.")] = 0
    repetition_penalty: Annotated[float, _option("Above 1, weakens every token seen.")] = 1
    seed: Annotated[int | None, _option("Makes the draws repeatable.")] = None
    stop: Annotated[
        list[str] | None, _option("End before this text. Repeatable.", metavar="TEXT")
    ] = None
    stop_token_ids: Annotated[
        list[int] | None, _option("End at this id. Repeatable.", "--stop-token-id", metavar="ID")
    ] = None
    ignore_eos: Annotated[bool, _option("Go past the model's stop ids.", "--ignore-eos")] = False
    logprobs: Annotated[
        int | None, _option("Add log-probabilities to JSON, with this many alternatives.")
    ] = None
    skip_special_tokens: Annotated[bool, _option("Leave special tokens out of the text.")] = True
    n: Annotated[int, _option("Answers to draw, for JSON.", "--n")] = 1
    min_tokens: Annotated[int, _option("Fewest tokens to generate.")] = 0
    logit_bias: Annotated[
        Any, _option("A JSON object of biases by token id.", parser=json.loads, metavar="JSON")
    ] = None
    prompt_logprobs: Annotated[int | None, _option("As --logprobs, of the prompt.")] = None

    def params(self, *, as_json: bool) -> SamplingParams:
        for flag, is_given in {
            "--logprobs": self.logprobs is not None,
            "--prompt-logprobs": self.prompt_logprobs is not None,
            "--n": self.n != 1,
        }.items():
            if is_given and not as_json:
                raise SettingError(f"{flag} needs --json: plain text has no place for them")
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return SamplingParams(**given)


@dataclass(frozen=True)
class TemplateOptions:
    """What goes to the chat template beside the user's turns."""

    system: Annotated[str | None, _option("A system message to start with.")] = None
    thinking: Annotated[
        bool, typer.Option("--thinking", help="Let Gemma 4 reason first, on standard error.")
    ] = False


JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, for machines.")]
