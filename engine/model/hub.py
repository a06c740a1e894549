"""Finds a model in a folder, in Hugging Face's cache or on the Hub. A cached one needs no network."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from infer.engine.errors import Refusal
from infer.engine.model import files


class ModelSource(NamedTuple):
    name: str
    folder: Path
    commit: str | None  # None for a folder of the user's


def locate(model: str, revision: str | None) -> ModelSource:
    """Make sure of all but the weights, so that a model can be refused before they are downloaded."""
    path = Path(model).expanduser()
    if path.is_dir():
        return ModelSource(model, path.absolute(), None)
    if path.exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise Refusal(f"--model {model} is not a folder. Give a folder that holds config.json, or a Hub id")
    cached = _cached(model, revision)
    if cached and not files.missing_weights(cached):  # the weights come last, so the rest is there
        return ModelSource(model, cached, cached.name)
    try:
        folder = _download(model, revision, list(files.SMALL_FILES))
    except Refusal:
        if not cached:
            raise
        folder = cached
    return ModelSource(model, folder, folder.name)


def fetch_weights(source: ModelSource, progress: Callable[[int, int], None]) -> None:
    """`progress` is called with bytes."""
    if source.commit and (missing := files.missing_weights(source.folder)):
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        total = 0
        with suppress(Exception):  # the download will say what is wrong
            urls = [hf_hub_url(source.name, name, revision=source.commit) for name in missing]
            total = sum(get_hf_file_metadata(url).size or 0 for url in urls)
        with _watching_growth(source.folder.parent.parent / "blobs", lambda done: progress(done, total)):
            _download(source.name, source.commit, missing)
    files.require_weights(source.folder, source.name)


def _cached(model: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):
        config = try_to_load_from_cache(model, "config.json", revision=revision)
        if isinstance(config, str) and Path(config).with_name("tokenizer_config.json").exists():
            return Path(config).parent
    return None


def _download(model: str, revision: str | None, names: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=names))
    except errors.GatedRepoError:
        advice = "it is gated. Accept its terms on its Hub page, then run `hf auth login` or set HF_TOKEN"
    except errors.RevisionNotFoundError:
        advice = f"it has no revision {revision}. Check --revision"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        advice = "there is no such folder, and no such model on the Hub. Check the name, or log in if it is private"
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())
        advice = f"it is not in the cache, and the download failed ({cause}). Check the name and the network"
    raise Refusal(f"cannot get the model {model}: {advice}")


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
    """Those that are named for one attempt, which no later attempt would go on with."""
    for descriptor in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            path = descriptor.readlink()
            if path.parent == folder.resolve() and path.match("*.*.incomplete"):
                path.unlink()
