"""Which rows go to which shard."""

import random
from collections import Counter

from infer.jobs.checkpoint.row_set import RowSet
from infer.jobs.shards import partition


def some_rows(draw, most):
    return sorted(draw.sample(range(2 * most), draw.randrange(most)))


def share_of(indices):
    return RowSet(range(index, index + 1) for index in indices)


def divided(texts, count):
    return partition.by_prefix(zip(texts, range(len(texts)), strict=True), partition.quotas(len(texts), [0] * count))


def test_a_share_behaves_as_the_list_of_its_rows():
    draw = random.Random(1)
    for _ in range(200):
        rows = some_rows(draw, 30)
        share, (start, stop) = share_of(rows), sorted(draw.choices(range(35), k=2))
        assert (list(share), len(share), list(share.part(start, stop))) == (rows, len(rows), rows[start:stop])
        for index in range(62):
            assert share.slot(index) == (rows.index(index) if index in rows else -1)
            assert share.count_below(index) == sum(row < index for row in rows)


def test_each_row_goes_to_one_shard_and_their_numbers_differ_by_at_most_one(monkeypatch):
    monkeypatch.setattr(partition, "_SORTED_AT_ONCE", 300)
    draw = random.Random(2)
    for _ in range(300):
        rows, count = some_rows(draw, 150), draw.randint(1, 12)
        prompts = [("".join(draw.choices("ab", k=draw.randrange(12))), row) for row in rows]
        wanted = partition.quotas(len(rows), [0] * count)
        assert max(wanted) - min(wanted) <= 1
        for shares in (partition.by_position(share_of(rows), wanted), partition.by_prefix(prompts, wanted)):
            assert sorted(row for share in shares for row in share) == rows
            assert list(map(len, shares)) == wanted


def test_rows_that_come_one_by_one_go_round():
    held = [0, 0, 0]
    for _ in range(9):
        held = [had + more for had, more in zip(held, partition.quotas(1, held), strict=True)]
    assert held == [3, 3, 3]


def test_shuffled_questions_stay_with_their_document():
    draw = random.Random(3)
    for documents, count in [(10, 3), (4, 2), (3, 3), (50, 8), (7, 7)]:
        texts = [f"Read this. {d}{'.' * 300} Question {q}" for d in range(documents) for q in range(12)]
        draw.shuffle(texts)
        computed = sum(len({texts[row][:20] for row in share}) for share in divided(texts, count))
        assert computed <= documents + (count - 1 if documents % count else 0)


def test_every_shard_gets_some_of_each_kind_of_row():
    """A costly kind must not fall to one shard only because it sorts together."""
    texts = [f"{'Examples. ' * 100}{kind} {number}: {'x' * 50}" for kind in ("Essay", "Label") for number in range(80)]
    for share in divided(texts, 4):
        assert Counter(row < 80 for row in share) == {True: 20, False: 20}


def test_a_billion_rows_are_divided_in_few_pieces_from_all_over_the_input():
    shares = partition.by_position(RowSet([range(10**9)]), partition.quotas(10**9, [0] * 1000))
    assert {len(share) for share in shares} == {10**6}
    assert max(len(list(share.runs())) for share in shares) == partition.PIECES
    assert {share.count_below(10**9 // 4) for share in shares} == {10**6 // 4}
