"""Start a server for each command line of a vLLM recipe, and ask it one question.

    JAX_NUM_CPU_DEVICES=8 python scripts/tools/check_recipe.py recipes/Google/Gemma4.md

The page is from github.com/vllm-project/recipes. A small random Gemma 4 and its assistant take the
place of its models, the server stays on loopback, and its batches are small so that few programs
compile. Lines that are then alike run once.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from gemma4_yoco.checkpoint.presets import PRESETS
from gemma4_yoco.cli import main as command
from gemma4_yoco.text import load_tokenizer

ASSISTANT = "random:tiny-assistant"
SMALL = ["--host", "127.0.0.1", "--port", "0", "--max-num-seqs", "1", "--max-batch-tokens", "16"]


def command_lines(page: str) -> list[tuple[str, ...]]:
    """The flags of each `vllm serve` and each container, without the model and the address."""
    lines = []
    for line in page.replace("\\\n", " ").splitlines():
        if found := re.match(r"vllm serve \S+(.*)|docker run .* vllm/\S+ +--model \S+(.*)", line):
            flags = re.sub(r"--(host|port) \S+", "", found[1] or found[2] or "")
            lines.append(tuple(shlex.split(flags.replace("<n_of_tokens>", "32k"), comments=True)))
    return lines


def write_checkpoint(folder: str) -> None:
    """The preset `tiny`, with the recipes' longest context and enough heads for eight devices."""
    PRESETS["tiny"] |= {"max_position_embeddings": 262_144, "num_attention_heads": 8}
    if command(["convert", "--model", "random:tiny", "--output", folder]):
        sys.exit(1)
    Path(folder, "tokenizer.json").write_text(load_tokenizer(None, None).spec)
    Path(folder, "chat_template.jinja").write_text("<bos>{{ messages[-1].content }}")


def serves(model: str, flags: list[str]) -> bool:
    args = [sys.executable, "-m", "gemma4_yoco", "serve", model, *flags, *SMALL]
    with subprocess.Popen(args, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                print(f"    {line}", end="", flush=True)
                if line.startswith("Listening on "):
                    return answers(line.split()[-1])
            return False
        finally:
            server.terminate()


def answers(url: str) -> bool:
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "ignore_eos": True}
    with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as reply:
        return json.load(reply)["usage"]["completion_tokens"] == 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("page", type=Path)
    lines = command_lines(parser.parse_args().page.read_text())
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(model := f"{folder}/model")
        for line in dict.fromkeys(lines):
            print(shlex.join(["serve", "MODEL", *line]), flush=True)
            flags = [re.sub(r"google/[\w.-]+-assistant", ASSISTANT, flag) for flag in line]
            failures += not serves(model, flags)
    print(f"{len(lines)} lines, {len(set(lines))} of them distinct: {failures} failed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
