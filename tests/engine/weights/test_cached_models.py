"""Finding a model that is already on disk, and telling it from others."""

import socket

from infer.engine.weights import downloads, files, hub
from support.models import SMOLLM, random_model


def test_a_cached_model_is_found_without_the_network(smollm, monkeypatch):
    attempts = []
    monkeypatch.setattr(socket.socket, "connect", lambda *arguments: attempts.append(arguments))
    monkeypatch.setattr(downloads, "download", lambda *arguments: attempts.append(arguments))
    for revision in (None, smollm.name):
        source = hub.locate(SMOLLM, revision)
        hub.fetch_weights(source, print)
        assert (source.folder, source.commit) == (smollm, smollm.name)
    assert attempts == []


def test_a_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    prints = [files.fingerprint(random_model(tmp_path / str(i), seed=seed)) for i, seed in enumerate([1, 1, 2])]
    assert prints[0] == prints[1] != prints[2]
