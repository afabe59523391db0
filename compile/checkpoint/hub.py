"""Download from the Hugging Face Hub only the files of a model that a build reads."""

import errno
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from huggingface_hub import constants, errors, hf_hub_download, list_repo_files, snapshot_download

from ait_diffusion.compile.checkpoint.folder import INDEX, NETWORKS, choose_weights, named_parts, read_json
from ait_diffusion.runtime.errors import CheckpointError

_LOG_IN = "run `hf auth login` or set HF_TOKEN"
# huggingface_hub 1 uses httpx and version 2 uses httpx2. Its own HTTP errors extend its client's.
_HTTP_ERROR: type[Exception] = next(
    kind for kind in errors.HfHubHTTPError.__mro__ if kind.__name__ == "HTTPError"
)
_FAILURES = (_HTTP_ERROR, OSError, errors.XetDownloadError)


def download(repo: str, revision: str | None, token: str | None, skip: Collection[str] = ()) -> Path:
    """The model's snapshot in the hub's cache, named by its commit. Offline, what the cache holds."""
    try:
        folder = Path(hf_hub_download(repo, INDEX, revision=revision, token=token)).parent
        parts = [part for part in named_parts(read_json(folder / INDEX)) if part not in skip]
        try:
            listing = list_repo_files(repo, revision=folder.name, token=token)
        except (_HTTP_ERROR, errors.OfflineModeIsEnabled):
            if all(_cached(folder / part) for part in parts):
                return folder
            raise
        wanted = [name for part in parts for name in _needed(part, listing)]
        snapshot_download(repo, revision=folder.name, token=token, allow_patterns=wanted)
        return folder
    except _FAILURES as error:
        cause, fix = _diagnose(error, repo, revision)
        raise CheckpointError(f"cannot get the model {repo}", cause=cause, fix=fix) from error


def download_folder(repo: str, folder: str, token: str | None) -> Path:
    """One network, such as a VAE, from the top of a repository or from a `folder` in it."""
    config = download_file(repo, str(PurePosixPath(folder, "config.json")), token)
    if not choose_weights(path.name for path in config.parent.glob("*")):
        commit = config.parents[len(PurePosixPath(folder).parts)].name
        with _explaining(repo, "weights"):
            listing = map(PurePosixPath, list_repo_files(repo, revision=commit, token=token))
            wanted = choose_weights(path.name for path in listing if path.parent == PurePosixPath(folder))
            patterns = [str(PurePosixPath(folder, name)) for name in ("config.json", *wanted)]
            snapshot_download(repo, revision=commit, token=token, allow_patterns=patterns)
    return config.parent


def download_file(repo: str, name: str, token: str | None) -> Path:
    with _explaining(repo, name):
        return Path(hf_hub_download(repo, name, token=token))


@contextmanager
def _explaining(repo: str, wanted: str) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        cause, fix = _diagnose(error, repo, None)
        raise CheckpointError(f"cannot get {repo}", cause=cause.replace(INDEX, wanted), fix=fix) from error


def download_vocabulary(repo: str, token: str | None) -> list[str]:
    """The paths of a model's vocab.json and merges.txt."""
    try:
        return [
            hf_hub_download(repo, f"tokenizer/{name}", token=token) for name in ("vocab.json", "merges.txt")
        ]
    except _FAILURES as error:
        raise CheckpointError(
            "a single file has no tokenizer, and CLIP's cannot be fetched",
            cause=_diagnose(error, repo, None)[0],
            fix="go online once, or install a package that holds it: pip install --no-deps open-clip-torch",
        ) from error


def _needed(part: str, listing: list[str]) -> list[str]:
    names = [path.name for path in map(Path, listing) if path.parent == Path(part)]
    if part in NETWORKS:
        names = ["config.json", *choose_weights(names)]
    else:
        names = [name for name in names if name.endswith((".json", ".txt"))]
    return [f"{part}/{name}" for name in names]


def _cached(folder: Path) -> bool:
    names = [path.name for path in folder.glob("*")]
    return bool(choose_weights(names) if folder.name in NETWORKS else names)


def _diagnose(error: Exception, repo: str, revision: str | None) -> tuple[str, str]:
    match error:
        case errors.GatedRepoError():
            return "the repository is gated", f"accept its terms at {constants.ENDPOINT}/{repo}; {_LOG_IN}"
        case errors.RepositoryNotFoundError():
            return (
                "there is no such folder, and the hub has no such repository or keeps it private",
                f"check the name; for a private repository, {_LOG_IN}",
            )
        case errors.RevisionNotFoundError():
            return f"it has no revision {revision!r}", "name one of its branches, tags or commits"
        case errors.RemoteEntryNotFoundError():
            return f"it has no {INDEX}", "choose a repository in the diffusers format"
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EACCES | errno.EROFS):
            return (
                f"cannot write to {constants.HF_HUB_CACHE}: {error.strerror}",
                "make room there, or set HF_HOME to another folder",
            )
    reason = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else str(error.__cause__ or error)
    return (
        f"it is not whole in {constants.HF_HUB_CACHE}, and the hub cannot be reached: {reason.strip()}",
        "go online, or give --model a diffusers folder; --model demo needs no download",
    )
