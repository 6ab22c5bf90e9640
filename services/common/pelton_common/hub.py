"""One snapshot of a Hugging Face repository. What is cached is used without asking the network."""

import errno
import fcntl
import logging
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

from pelton_common.errors import CheckpointError

log = logging.getLogger(__name__)

_CURES = {
    403: "check what HF_TOKEN may read, and any proxy or mirror",
    429: "wait and try again; the limits are higher with HF_TOKEN set",
}


class Repository:
    def __init__(self, model: str, revision: str = "main") -> None:
        self._model = model
        self._revision = revision
        self._cache = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
        self._remove_partial_downloads()

    def fetch(self, name: str, *, optional: bool = False) -> Path | None:
        """Return a file, or None if there is none. The first one fixes the snapshot."""
        try:
            path = self._cached_or_downloaded(name, optional)
        except Exception as wrapped:  # the hub's transport errors share no base class
            is_wrapper = isinstance(wrapped, errors.LocalEntryNotFoundError)
            error = (is_wrapper and wrapped.__cause__) or wrapped
            if optional and _status(error) == 404:  # a mirror's does not say what is missing
                self._remember_absent(name)
            elif not isinstance(error, errors.RemoteEntryNotFoundError):
                raise CheckpointError(self._explain(name, error)) from None
            return None
        if path is not None:
            self._revision = path.parents[name.count("/")].name
        return path

    def _cached_or_downloaded(self, name: str, optional: bool) -> Path | None:
        cached = hub.try_to_load_from_cache(self._model, name, revision=self._revision)
        if cached is not None:  # the cache also remembers which files don't exist
            return Path(cached) if isinstance(cached, str) else None
        if optional and self._offline:
            return None  # a cache that another tool filled
        return Path(hub.hf_hub_download(self._model, name, revision=self._revision))

    @cached_property
    def _offline(self) -> bool:
        """Whether there is no way to the hub. One that answers, if only with an error, is there."""
        if constants.HF_HUB_OFFLINE:
            return True
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(self._model, "config.json"))
        except errors.HfHubHTTPError:
            pass
        except Exception as error:
            log.warning("using only the cached files of %s: no hub (%s)", self._model, error)
            return True
        return False

    def _explain(self, name: str, error: BaseException) -> str:
        model = self._model
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{model} is gated: accept its licence at https://huggingface.co/{model} "
                "and set HF_TOKEN"
            )
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return (
                f"{model} is neither a folder nor a model on Hugging Face: check the spelling, "
                "or set HF_TOKEN if it is private"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{model} has no branch, tag or commit {self._revision}: check --revision"
        reason = str(error).strip().partition("\n")[0]
        cure = "check the name, HF_TOKEN and the network"
        if os.strerror(errno.ENOSPC) in str(error):  # the Xet downloader gives only the words
            cure = f"make room in {constants.HF_HUB_CACHE}, set HF_HOME to a larger disk"
        if isinstance(error, errors.HfHubHTTPError):
            status, said = error.response.status_code, error.server_message
            reason = f"the hub answers {status}: {said or error.response.reason_phrase}"
            cure = "try again later" if status >= 500 else _CURES.get(status, cure)
        return (
            f"{name} of {model} is not cached and cannot be downloaded "
            f"({' '.join(reason.split())}): {cure}, or give a folder"
        )

    def _remember_absent(self, name: str) -> None:
        """The hub's client does this only if the 404 names the commit, and mirrors' don't."""
        marker = self._cache / ".no_exist" / self._revision / name
        with suppress(OSError):  # a read-only cache
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()

    def _remove_partial_downloads(self) -> None:
        """A killed download leaves a file that no later one resumes. A live one holds its lock."""
        locks = self._cache.parent / ".locks" / self._cache.name
        for partial in self._cache.glob("blobs/*.*.incomplete"):
            blob = partial.name.partition(".")[0]
            with suppress(OSError), (locks / f"{blob}.lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
