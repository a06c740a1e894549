"""What cannot be read in a folder is named, and holds up no other file."""

import errno
import os
from pathlib import Path

import pytest
from fsspec import AbstractFileSystem
from fsspec.implementations.ftp import FTPFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry

from infer.engine.core import backoff
from infer.engine.core.errors import Refusal
from infer.jobs.core.errors import Stopped
from infer.jobs.core.options import JobSpec
from infer.jobs.inputs.listing import Found, list_inputs


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("d/a.jsonl", "d/locked/b.jsonl", "d/z.jsonl"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text('{"prompt": "a"}\n')
    return Path("d")


def listed(name):
    listing = list_inputs(JobSpec([name], "model", {}), None)
    return listing, [each.name for each in listing.inputs]


def forbid(monkeypatch, *names):
    """No mode would stop root."""
    scandir = os.scandir

    def guarded(path):
        if Path(path).name in names:
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)


def test_a_subfolder_that_cannot_be_listed(folder, monkeypatch):
    for name in ("lost+found", "_temporary"):
        (folder / name).mkdir()
    forbid(monkeypatch, "locked", "lost+found", "_temporary")
    listing, names = listed("d")
    assert (names, listing.unreadable) == (["d/a.jsonl", "d/z.jsonl"], ["cannot list d/locked: Permission denied"])
    assert listing.hides(os.path.realpath("d/locked/b.jsonl"))
    assert not listing.hides(os.path.realpath("d/locked.jsonl"))
    with pytest.raises(Refusal, match="cannot list d/locked"):
        listed("d/locked")


@pytest.mark.parametrize("pattern", ["d/**/*.jsonl", "d/*/*.jsonl", "d/**", "*/**/b.jsonl"])
def test_a_folder_that_a_pattern_cannot_list(folder, monkeypatch, pattern):
    (folder / "lost+found").mkdir()
    forbid(monkeypatch, "locked", "lost+found")
    listing, _ = listed(pattern)
    assert listing.unreadable == ["cannot list d/locked: Permission denied"]
    assert listing.hides(os.path.realpath("d/locked/b.jsonl"))
    assert listed("d/*.jsonl")[0].unreadable == listed("d/*/b.jsonl")[0].unreadable == []
    with pytest.raises(Refusal, match="cannot list d/locked"):
        listed("d/locked/*.jsonl")


@pytest.mark.parametrize("name", ["d", "d/*.jsonl"])
@pytest.mark.parametrize("target", ["../gone.jsonl", "link.jsonl"])
def test_a_link_that_leads_nowhere_until_it_is_mended(folder, name, target):
    (folder / "link.jsonl").symlink_to(target)
    (folder / "latest.png").symlink_to("gone.png")
    listing, names = listed(name)
    assert (names[0], names[-1], "d/link.jsonl" in names) == ("d/a.jsonl", "d/z.jsonl", False)
    assert [message.partition(" to ")[0] for message in listing.unreadable] == ["cannot follow the link d/link.jsonl"]
    (folder / "link.jsonl").unlink()
    (folder / "link.jsonl").symlink_to("locked/b.jsonl")
    listing, names = listed(name)
    assert (listing.inputs[1][:2], listing.unreadable) == (("d/link.jsonl", os.path.realpath("d/locked/b.jsonl")), [])


def test_a_named_pipe_and_a_loop_of_folders_keep_no_one_waiting(folder):
    os.mkfifo(folder / "pipe.jsonl")
    (folder / "locked/up").symlink_to("..")
    (folder / "also").symlink_to("locked")
    listing, names = listed("d")
    assert (names, listing.passed_over) == (["d/a.jsonl", "d/locked/b.jsonl", "d/z.jsonl"], ["d/pipe.jsonl"])


@pytest.mark.parametrize("name", ["memory://d", "memory://d/**/*.jsonl"])
def test_a_remote_subfolder_that_cannot_be_listed_is_not_taken_for_empty(monkeypatch, name):
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "cachable", False)
    monkeypatch.setattr(MemoryFileSystem, "find", AbstractFileSystem.find)  # as FTP and SSH have it
    monkeypatch.setattr(backoff, "PATIENCE", -1)
    MemoryFileSystem().pipe({"/d/a.jsonl": b"{}", "/d/sub/b.jsonl": b"{}"})
    ls = MemoryFileSystem.ls

    def failing(self, path, **options):
        if path.endswith("sub"):
            raise error
        return ls(self, path, **options)

    monkeypatch.setattr(MemoryFileSystem, "ls", failing)
    error = ConnectionResetError
    with pytest.raises(Stopped, match="the connection failed"):
        listed(name)
    error = PermissionError
    listing, names = listed(name)
    assert (names, listing.unreadable) == (["memory:///d/a.jsonl"], ["cannot list memory:///d/sub: Permission denied"])
    assert listed("memory://d/other*/*.jsonl")[0].unreadable == []


def test_a_folder_on_a_host_keeps_its_login_and_outlasts_a_hang_up(monkeypatch):
    hang_ups = [EOFError()]

    class Ftp(AbstractFileSystem):
        protocol = "ftp"
        _strip_protocol, _get_kwargs_from_urls = (
            FTPFileSystem._strip_protocol,
            staticmethod(FTPFileSystem._get_kwargs_from_urls),
        )

        def ls(self, path, detail=True):
            if hang_ups:
                raise hang_ups.pop()
            return [{"name": "/d/a.jsonl", "type": "file", "size": 1}] if path == "/d" else []

    monkeypatch.setitem(_registry, "ftp", Ftp)
    monkeypatch.setattr(backoff, "FIRST_PAUSE", 0)
    listing, _ = listed("ftp://me:PASS@127.0.0.1:1/d")
    assert listing.inputs == [Found("ftp://127.0.0.1:1/d/a.jsonl", "ftp://me:PASS@127.0.0.1:1/d/a.jsonl", None)]
