"""Downloads from the Hub into its cache through huggingface_hub, and explains in plain words why a download failed.

The library is slow to import, so each function imports only the parts that it uses.
"""

import difflib
import errno
import logging
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from infer.engine.core.errors import Refusal

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


def cached_folder(name: str, revision: str, file: str) -> Path | None:
    """The revision's folder in the cache, if it holds `file`."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError, OSError):
        if isinstance(path := try_to_load_from_cache(name, file, revision=revision), str):
            return Path(path).parent
    return None


def cached_listing(name: str, commit: str) -> list[str]:
    """The names of all the commit's files, a list that any `download` leaves in the cache. Empty if unknown."""
    from huggingface_hub import errors, get_cached_repo_tree

    with suppress(errors.CachedRepoTreeNotFoundError):
        return [file.path for file in get_cached_repo_tree(name, revision=commit)]
    return []


def resolve(name: str, revision: str) -> str:
    """The commit of a revision. It makes one attempt with a timeout, so that a missing network shows soon."""
    from huggingface_hub import HfApi, constants

    return str(HfApi().model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha)


def download(name: str, commit: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    _silence_the_library()
    return Path(snapshot_download(name, revision=commit, allow_patterns=patterns))


def download_large(name: str, commit: str, names: list[str], progress: Callable[[int, int], None]) -> None:
    """Downloads weights, after checking that the disk has room, and reports progress in bytes."""
    from huggingface_hub import snapshot_download

    resolve(name, commit)
    blobs = _repository(name) / "blobs"
    blobs.mkdir(exist_ok=True)
    _silence_the_library()
    planned = snapshot_download(name, revision=commit, allow_patterns=names, dry_run=True)
    total = sum(file.file_size or 0 for file in planned if file.will_download)  # another commit's copy is only linked
    free = shutil.disk_usage(blobs).free
    if total > free:
        raise OSError(errno.ENOSPC, f"it takes {total / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
    progress(0, total)
    with _watching_growth(blobs, lambda done: progress(min(max(done, 0), total), total)):
        download(name, commit, names)


def point(name: str, branch: str, commit: str) -> None:
    """Points the cache's ref for a branch or tag at this commit."""
    path = _repository(name) / "refs" / branch
    with suppress(OSError):  # the cache may be read-only
        if branch != commit:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = _repository(name) / "snapshots" / commit / f".{secrets.token_hex(8)}"
            partial.write_text(commit)
            partial.replace(path)


@contextmanager
def explained(name: str, revision: str, noun: str, revision_option: str) -> Iterator[None]:
    """Turns a failure to get something from the Hub into a Refusal."""
    from huggingface_hub import errors, utils

    httpx = utils.httpx  # type: ignore[attr-defined]  # whichever package this version is built on
    try:
        yield
    except (httpx.HTTPError, OSError, RuntimeError, errors.HFValidationError) as error:
        raise Refusal(f"cannot get the {noun} {name}: {_advice(error, name, revision, revision_option)}") from None


def _silence_the_library() -> None:
    """Its progress bars and warnings would corrupt the dashboard and JSON logs."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


def _advice(error: BaseException, name: str, revision: str, revision_option: str) -> str:
    from huggingface_hub import constants, errors, get_token

    while isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError) and error.__cause__:
        error = error.__cause__
    cause = " ".join(str(error).split())[:200] or type(error).__name__
    fetch = "On a node with no network, first run `infer fetch` with the same model on one that shares the cache"
    if isinstance(error, errors.GatedRepoError):
        page = f"{constants.ENDPOINT}/{name}"
        if get_token():
            return f"it is gated, and your token has no access. Accept its terms at {page}, or wait to be admitted"
        return f"it is gated. Accept its terms at {page}, then run `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision {revision}. Check {revision_option}"
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    hidden = status == 401 and not get_token()  # without a token, the Hub does not say whether it exists
    if hidden or isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        advice = "Check the name, or log in if it is private"
        return f"there is no such folder, and nothing by that name on the Hub{_similar(name)}. {advice}"
    if status in (401, 403):
        return f"the Hub refused access ({status}){_similar(name)}. Check the name, and HF_TOKEN or `hf auth login`"
    if status:
        advice = "Try again later" if status == 429 or status >= 500 else f"Check the name and {revision_option}"
        return f"it is not in the cache, and {constants.ENDPOINT} answered {status}{_similar(name)}. {advice}"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"it is not in the cache, and HF_HUB_OFFLINE is set{_similar(name)}. {fetch}"
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return f"it cannot be written to {constants.HF_HUB_CACHE}: {error.strerror}. Set HF_HUB_CACHE to another folder"
    return f"it is not in the cache, and {constants.ENDPOINT} cannot be reached ({cause}){_similar(name)}. {fetch}"


def _similar(name: str) -> str:
    folders = _repository(name).parent.glob("models--*")
    cached = [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]
    close = [] if name in cached else difflib.get_close_matches(name, cached, 1, 0.85)
    return f". The cache has {close[0]}" if close else ""


def _repository(name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"


@contextmanager
def _watching_growth(folder: Path, report: Callable[[int], None]) -> Iterator[None]:
    def size() -> int:
        return sum(path.stat().st_size for path in folder.glob("*"))

    def watch() -> None:
        try:
            while not done.wait(0.2):
                with suppress(OSError):  # a file was renamed meanwhile
                    report(size() - before)
        except Exception:  # the caller has given up, and the process is about to end in mid-download
            _remove_own_partial_files(folder)

    done, before = threading.Event(), size()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _remove_own_partial_files(folder: Path) -> None:
    """Removes this process's partial downloads. Each is named for one attempt, so no later one could resume it."""
    for descriptor in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            path = descriptor.readlink()
            if path.parent == folder.resolve() and path.match("*.*.incomplete"):
                path.unlink()
