"""Downloads from the Hugging Face Hub into its cache. A cached model opens offline."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors, logging
from huggingface_hub.utils import disable_progress_bars

from gemma4_yoco.checkpoint.safetensors_files import INDEX, TOKENIZER_FILES
from gemma4_yoco.errors import CheckpointError

_SMALL_FILES = ["config.json", "generation_config.json", *TOKENIZER_FILES, INDEX]


def fetch_small_files(repo: str) -> Path:
    """The folder of the repository's current commit, with all that is needed but the weights."""
    with _hub_call(repo, progress=False):
        return Path(str(huggingface_hub.snapshot_download(repo, allow_patterns=_SMALL_FILES)))


def fetch_weights(repo: str, folder: Path, files: list[str], *, progress: bool) -> None:
    for file in files:
        if not (folder / file).exists():
            with _hub_call(f"{repo}/{file}", progress=progress):
                # The folder is named for its commit. Weights must come from the config's.
                huggingface_hub.hf_hub_download(repo, file, revision=folder.name)


@contextmanager
def _hub_call(subject: str, *, progress: bool) -> Iterator[None]:
    verbosity = logging.get_verbosity()
    if not progress:
        logging.set_verbosity_error()
    try:
        with nullcontext() if progress else disable_progress_bars():
            yield
    except Exception as error:  # the hub lets its HTTP and Xet clients' own errors through
        raise CheckpointError(f"{subject} {_explain(error)}") from error
    finally:
        logging.set_verbosity(verbosity)


def _explain(error: BaseException) -> str:
    # When a request fails the hub tries its cache, and reports that miss with the failure as cause.
    uncached = isinstance(error, errors.LocalEntryNotFoundError)
    cause = (error.__cause__ or error) if uncached else error
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    if isinstance(cause, errors.GatedRepoError) or status == 403:
        return "is gated or forbidden: ask for access on the hub, then run `hf auth login`"
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        return "is not on the hub (weights are read from safetensors only)"
    if status in (401, 404):
        return "is neither a folder nor on the hub; for a private model, run `hf auth login`"
    reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
    if uncached:
        return f"is not in the cache, and the hub cannot be reached: {reason}"
    return f"could not be downloaded: {reason}"
