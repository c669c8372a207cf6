"""Downloads from the Hugging Face Hub into its cache. A cached model opens offline.

Offline, a branch or tag means the commit that the cache's `refs/<revision>` names. The hub's client
moves that ref on any download by name, even of a config alone. So files are downloaded by commit,
and a ref moves only when the new commit's weights are in the cache.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import huggingface_hub
from huggingface_hub import errors, logging
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, hf_raise_for_status

from gemma4_yoco.checkpoint.safetensors_files import (
    ADAPTER_CONFIG,
    INDEX,
    PROCESSOR_CONFIG,
    TOKENIZER_FILES,
    weight_files,
)
from gemma4_yoco.checkpoint.schemes import MODELOPT_CONFIG
from gemma4_yoco.errors import CheckpointError

_SMALL_FILES = ["config.json", "generation_config.json", ADAPTER_CONFIG, *TOKENIZER_FILES, INDEX]
_SMALL_FILES += [MODELOPT_CONFIG, PROCESSOR_CONFIG]
_DEFAULT_BRANCH = "main"
_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, in the hub's cache."""

    repo: str
    revision: str  # the branch, tag or commit that was asked for
    folder: Path

    @classmethod
    def fetch(cls, repo: str, revision: str | None) -> Self:
        """Downloads all that is needed but the weights."""
        subject = repo if revision is None else f"{repo} at revision {revision!r}"
        revision = revision or _DEFAULT_BRANCH
        with _hub_call(subject, progress=False):
            snapshot = cls(repo, revision, _small_files(repo, revision))
        if not snapshot._ref.exists():
            snapshot._move_ref()
        return snapshot

    @property
    def commit(self) -> str:
        return self.folder.name

    def fetch_weights(self, *, progress: bool, files: list[str] | None = None) -> None:
        for file in files or weight_files(self.folder):
            if not (self.folder / file).exists():
                with _hub_call(f"{self.repo}/{file}", progress=progress):
                    huggingface_hub.hf_hub_download(self.repo, file, revision=self.commit)
        self._move_ref()

    def names(self) -> list[str]:
        """Of the commit's files. Offline, of those that are in the cache."""
        try:
            api = huggingface_hub.HfApi()
            info = api.model_info(self.repo, revision=self.commit, timeout=_TIMEOUT_SECONDS)
        except Exception:  # as in `_small_files`
            return [file.relative_to(self.folder).as_posix() for file in self.folder.rglob("*")]
        return [sibling.rfilename for sibling in info.siblings or ()]

    @contextmanager
    def stream(self, file: str, start: int = 0) -> Iterator[Callable[[int], bytes]]:
        """A function that reads a file's next bytes from the hub, and keeps none in the cache."""
        url = huggingface_hub.hf_hub_url(self.repo, file, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-"}
        options = {"headers": headers, "follow_redirects": True, "timeout": _TIMEOUT_SECONDS}
        with (
            _hub_call(f"{self.repo}/{file}", progress=False),
            huggingface_hub.get_session().stream("GET", url, **options) as response,  # type: ignore[arg-type]
        ):
            hf_raise_for_status(response)
            chunks, buffer = response.iter_bytes(), bytearray()

            def read(size: int) -> bytes:
                while len(buffer) < size and (chunk := next(chunks, None)) is not None:
                    buffer.extend(chunk)
                data = bytes(buffer[:size])
                del buffer[:size]
                return data

            for skipped in range(0, 0 if response.status_code == 206 else start, 2**20):
                read(min(2**20, start - skipped))  # a mirror may ignore the range
            yield read

    @property
    def _ref(self) -> Path:
        return self.folder.parents[1] / "refs" / self.revision

    def _move_ref(self) -> None:
        if self.revision == self.commit:
            return
        with suppress(OSError):  # a read-only cache still serves its files
            if not self._ref.exists() or self._ref.read_text() != self.commit:
                self._ref.parent.mkdir(parents=True, exist_ok=True)
                scratch = self.folder.parents[1] / f".{uuid.uuid4().hex}.ref"
                scratch.write_text(self.commit)
                scratch.replace(self._ref)  # so that no reader sees an empty ref


def _small_files(repo: str, revision: str) -> Path:
    """Downloads all but the weights, and returns their folder. Offline, it uses the cache."""

    def download(revision: str | None, *, offline: bool) -> Path:
        folder = huggingface_hub.snapshot_download(
            repo, revision=revision, allow_patterns=_SMALL_FILES, local_files_only=offline
        )
        return Path(str(folder))

    try:
        info = huggingface_hub.HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
    except errors.RevisionNotFoundError:
        raise
    except Exception as failure:  # the HTTP client's own errors, whose types vary by release
        try:
            return download(revision, offline=True)
        except errors.LocalEntryNotFoundError as miss:
            raise miss from failure
    return download(info.sha, offline=False)


@contextmanager
def _hub_call(subject: str, *, progress: bool) -> Iterator[None]:
    verbosity = logging.get_verbosity()
    if not progress:
        logging.set_verbosity_error()
    try:
        with nullcontext() if progress else disable_progress_bars():
            yield
    except CheckpointError:
        raise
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
    if isinstance(cause, errors.RevisionNotFoundError):
        return "is not on the hub: the repository has no such branch, tag or commit"
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        return (
            "is not on the hub (weights are read from safetensors only; "
            "a GGUF repository is given as owner/name:Q4_0)"
        )
    if status in (401, 404):
        return "is neither a folder nor on the hub; for a private model, run `hf auth login`"
    reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
    if uncached:
        return f"is not in the cache, and the hub cannot be reached: {reason}"
    return f"could not be downloaded: {reason}"
