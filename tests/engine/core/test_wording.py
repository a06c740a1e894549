"""Nouns and verbs agree with their counts."""

from infer.engine.core.wording import out_of, plural


def test_a_noun_agrees_with_its_count():
    assert [plural(count, "row") for count in (0, 1, 2000)] == ["0 rows", "1 row", "2,000 rows"]
    assert [plural(count, "row is", "rows are") for count in (1, 2)] == ["1 row is", "2 rows are"]


def test_a_verb_agrees_with_a_part_of_a_whole():
    parts = [out_of(*pair, "row") for pair in [(0, 1), (1, 1), (1, 3), (2, 3)]]
    assert parts == ["0 of 1 row is", "1 of 1 row is", "1 of 3 rows is", "2 of 3 rows are"]
