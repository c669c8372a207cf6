"""Serve the tests' scripted model, which calls the tool of check_agents.py as Gemma 4 would.

    PYTHONPATH=. python scripts/tools/serve_scripted.py FOLDER

Everything but the model is real: the checkpoint's tokenizer and template, the grammars and the
routes. No weights are loaded.
"""

import argparse
import signal
from pathlib import Path

from gemma4_yoco.text import load_tokenizer
from tests.gemma4_yoco.server.agent import Shipper
from tests.gemma4_yoco.server.scripted import running

GEMMA_VOCAB_SIZE, GEMMA_BOS = 262144, 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds Gemma 4's tokenizer and chat template")
    tokenizer = load_tokenizer(parser.parse_args().folder, GEMMA_BOS, needs_bos=True)
    model = Shipper(tokenizer, GEMMA_VOCAB_SIZE)
    with running(model, served_model_name="google/gemma-4-E2B-it") as server:
        print(f"http://127.0.0.1:{server.port}", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
