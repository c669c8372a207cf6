"""How much quantised weights or an FP8 KV cache raise a model's perplexity on real text.

    python scripts/bench/perplexity.py --quantization fp8 --kv-dtype fp8
    python scripts/bench/perplexity.py --quantization int4 fp8-w8a8 --copies model-Q4_0.gguf

Each setting that is given is measured alone, and then the first of each together. `--copies` are
quantised checkpoints of the model. The text is cut into windows that are scored apart. Unless a
file is named, it is the Python language reference that comes with the interpreter. The exit status
is 1 if an FP8 setting alone raises perplexity by the limit or more.
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from gemma4_yoco import LLM
from gemma4_yoco.engine.config import EngineArgs, resolve
from gemma4_yoco.engine.inputs import InputProcessor

LIMIT = 0.02
SETTINGS = ("quantization", "embedding_quantization", "kv_dtype")


def windows_of(model: str, text: str, count: int, length: int) -> np.ndarray:
    """Spread evenly over the text."""
    tokenizer = InputProcessor.of(resolve(EngineArgs(model))).tokenizer
    if tokenizer is None:
        sys.exit(f"{model} has no tokenizer")
    ids = np.array(tokenizer.encode(text))
    if len(ids) < count * length:
        sys.exit(f"the text has {len(ids)} tokens, too few for {count} windows of {length}")
    return np.stack([part[:length] for part in np.array_split(ids, count)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=512, help="tokens in a window")
    parser.add_argument("--dtype", default="auto")
    for setting in SETTINGS:
        parser.add_argument(f"--{setting.replace('_', '-')}", nargs="+", default=[])
    parser.add_argument("--copies", nargs="+", default=[])
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(topics.values())
    windows = windows_of(args.model, text, args.windows, args.length).tolist()

    def losses(model: str = args.model, **settings: Any) -> np.ndarray:
        sizes = {"max_model_len": args.length, "max_num_seqs": 1}
        return -np.mean(LLM(model, dtype=args.dtype, **sizes, **settings).score(windows), 1)

    given = {key: values for key in SETTINGS if (values := getattr(args, key))}
    runs = [{key: value} for key in given for value in given[key]]
    runs += [{key: given[key][0] for key in given}] * (len(given) > 1)
    plain, passed = losses(), True
    print(f"unquantised: {np.exp(plain.mean()):.3f} on {args.windows} windows of {args.length}")
    for settings in runs + [{"model": copy} for copy in args.copies]:
        change = losses(**settings) - plain
        rise, error = np.expm1(change.mean()), change.std(ddof=1) / len(change) ** 0.5
        name = ", ".join(f"{key}={value}" for key, value in settings.items())
        print(
            f"{name}: {np.exp((plain + change).mean()):.3f}, {rise:+.2%} ± {error:.2%}", flush=True
        )
        passed &= list(settings.values()) != ["fp8"] or rise < LIMIT
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
