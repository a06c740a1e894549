"""--vote adds the answer that most samples give."""

from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infer.engine.core.errors import Refusal
from infer.jobs.outputs.vote import majority_of
from support.fakes import FAKE_MACHINERY


def samples(*texts, finish_reason="stop"):
    return [{"text": text, "finish_reason": finish_reason} for text in texts]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *[("3 + 4 = 7.", "7"), ("It costs $1,250.50!", "1250.5"), ("#### 18.00", "18"), ("100", "100")],
        *[("so -5", "-5"), ("x=\u22125", "-5"), ("-$20", "-20"), ("pages 10-15", "15"), ("(1+2)-3", "3"), ("-0", "0")],
        *[("1,2,3", "3"), ("1,2345", "2345"), ("is .5", "0.5"), ("Done.5", "5"), ("so...7", "7"), ("3/4 of", "3/4")],
        *[(r"\boxed{42}", "42"), ("**12**%", "12"), ("9" * 5000, "9" * 5000), ("none. -", None)],
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_last_number(text, number):
    assert majority_of(samples(text), "number")[0] == number


@pytest.mark.parametrize(
    ("how", "texts", "expected"),
    [
        ("text", ["Lyon", " Paris.\n", "paris", "", " ", ""], ("Paris.", 2)),
        ("text", ["b", "a", "b", "a"], ("b", 2)),
        ("text", ["a", "b", "b", "a", "c"], ("a", 2)),
        ("text", ["7", "1,000", "1000.0"], ("1,000", 2)),
        ("number", ["no idea", "no idea", "1 or 2"], ("2", 1)),
        ("regex:answer is (\\w)", ["answer is A, or the answer is B", "answer is B", "answer is A", "A"], ("B", 2)),
        ("regex:yes|no", ["yes, no", "maybe"], ("no", 1)),
        ("regex:\\((\\w)\\)|= (\\w)", ["(a)", "= b", "(b)"], ("b", 2)),
        ("regex:\\d*", ["1 and 23 more"], ("23", 1)),
        ("field:a", ['{"a": "x"}', '{"a": false}', '{"a": false}', '{"a": null}', '{"a": "x', "[]"], ("false", 2)),
        ("field:a.b", ['{"a": {"b": 0}}', '{"a": 1}'], ("0", 1)),
        ("field:a", ["{}", "text"], (None, 0)),
    ],
)
def test_the_majority(how, texts, expected):
    assert majority_of(samples(*texts), how)[:2] == expected


def test_an_answer_that_was_cut_off_has_no_last_number():
    cut = samples("2 + 3", "2 + 3", finish_reason="length")
    assert majority_of([*cut, *samples("5")], "number") == ("5", 1, 2)
    assert majority_of([*cut, *samples("5")], "text") == ("2 + 3", 2, 0)


@pytest.mark.parametrize("how", ["numbers", "regex:(", "field:", "(\\d+)"])
def test_another_way_to_vote_is_refused(job, how):
    with pytest.raises(Refusal, match="--vote"):
        job.fake_run(vote=how)


def test_a_retry_of_the_samples_that_were_cut_off_counts_the_votes_again(job):
    job.write([{"prompt": "a"}, {"prompt": ""}])
    options = "--n", 12, "--temperature", 5, "--seed", 1, "--regex", "[1-4]|[A-D]ow 5", "--vote", "number"
    job.run_inline(*options, "--max-tokens", 3, expect=3)
    before, failed = job.records()
    job.infer_inline("retry", job.output.name, "--finish-reason", "length", "--max-tokens", 9, expect=3)
    after = job.records()[0]

    assert {sample["finish_reason"] for sample in before["samples"]} == {"stop", "length"}
    for record in (before, after):
        counts = Counter(sample["text"][-1] for sample in record["samples"] if sample["finish_reason"] == "stop")
        assert (record["majority"], record["votes"]) == counts.most_common(1)[0]
        assert record["text"][-1] == record["majority"]
        assert record["completion_tokens"] == sum(sample["completion_tokens"] for sample in record["samples"])
    assert (before["majority"], before["votes"]) != (after["majority"], after["votes"])
    assert (failed["majority"], failed["votes"]) == (None, None)


def test_a_vote_with_no_answers_is_warned_of_once_and_is_typed_in_parquet(job):
    job.write([{"prompt": "a"}, {"prompt": "b"}])
    log = job.quick("--vote", "number")
    assert log.count("no sample has an answer for --vote number") == 1
    job.infer_inline("export", job.output.name, "out.parquet", machinery=FAKE_MACHINERY)
    table = pq.read_table(job.folder / "out.parquet", columns=["majority", "votes"])
    assert table.schema.types == [pa.string(), pa.int64()]
    assert table.to_pylist() == [{"majority": None, "votes": 0}] * 2


@pytest.mark.parametrize(
    ("text", "number"),
    [
        (r"\boxed{\frac{3}{4}}", "3/4"),
        (r"$-\dfrac{1}{2}$", "-1/2"),
        (r"\boxed{1{,}250}", "1250"),
        (r"\boxed{10,\!000}", "10000"),
        (r"\(70\,000\)", "70000"),
        (r"It is 72 m^2, or $72 \text{ m}^{2}$.", "72"),
    ],
)
def test_a_number_in_latex_is_taken_whole(text, number):
    assert majority_of([{"text": text, "finish_reason": "stop"}], "number") == (number, 1, 0)
