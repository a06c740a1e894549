"""The manual names only what exists, and its traced step is what the engine does."""

import re
from itertools import pairwise
from pathlib import Path

import pytest

from infer.engine.runner import batch_layout
from support.engines import request
from support.fake_runner import engine_for, engine_limits

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
ARCHITECTURE = (ROOT / "docs" / "architecture.md").read_text()


def anchors_in(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
        for title in re.findall(r"(?m)^#+ (.*)", page.read_text())
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_named_files_exist(page):
    text = page.read_text()
    links = re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", text)
    assert links
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors_in(target), f"{name}#{anchor}"
    paths = re.findall(
        r"(?<![\w./-])(?:cli|jobs|engine|kernels|tests|benchmarks|sample_data)/[\w/-]*(?:\.py\b|/(?=`))", text
    )
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_tables_that_features_are_to_be_listed_in_are_where_it_says():
    places = re.findall(r"`(\w+)` in `([\w/]+\.py)`", ARCHITECTURE)
    assert len(places) > 10
    assert [(name, path) for name, path in places if not re.search(rf"\b{name}\b", (ROOT / path).read_text())] == []


def test_the_traced_steps_are_the_engines(monkeypatch):
    engine, runner = engine_for(engine_limits(block_size=4, step_tokens=8, cheap_step_tokens=8), overlap=False)
    for number, prompt in enumerate(re.findall(r"(?m)^[ABC]: (.*)", ARCHITECTURE)):
        engine.add(request(number, list(map(int, prompt.split())), max_tokens=3, ignore_eos=True))
    while engine.busy:
        engine.step()

    rows = []
    for number, batch in enumerate(runner.steps, 1):
        chunks, (tables,) = batch.chunks, batch.chunks.block_tables
        copies = "".join(f"{source} to {target} " for source, target in batch.transfers.copies)
        for chunk, (start, end) in enumerate(pairwise([*tables.starts, None])):
            length, size = chunks.lengths[chunk], chunks.token_starts[chunk + 1] - chunks.token_starts[chunk]
            blocks, samples = " ".join(map(str, tables.blocks[start:end])), "yes" if chunk in batch.sampled else "no"
            rows.append(
                f"| {number} | {'ABC'[chunk]} | {length - size}-{length - 1} | {blocks} | {samples} | {copies}|"
            )
    assert re.findall(r"(?m)^\| \d \| [ABC] .*", ARCHITECTURE) == rows

    monkeypatch.setattr(batch_layout, "BLOCK_SIZE", 4)
    columns, (group,), _ = batch_layout.BatchLayout.of(runner.steps[1].chunks, [4])
    shown = re.findall(r"(?m)^(?:tokens|positions|slot_mapping) +([\d ]+)$", ARCHITECTURE)
    assert [list(map(int, line.split())) for line in shown] == [
        column.tolist() for column in (columns.tokens, columns.rotary_positions, group.slot_mapping)
    ]
