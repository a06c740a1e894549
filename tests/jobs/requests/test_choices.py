"""Multiple choice: each row's own choices, and their likelihoods as lm-evaluation-harness defines them."""

import csv
import math
import re
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from infer.engine.core.errors import Refusal
from support import oracle
from support.models import TOKENIZER
from support.openai import body_of, chat, completions
from support.talkers import OPENS_THINKING, answers, talker

FIELD = {"labels_field": "choices"}
LIKELIHOOD = FIELD | {"label_scoring": "likelihood"}
NULLS = dict.fromkeys(["label", "label_index", "label_probs", "label_logprobs", "choice_probs", "choice_logprobs"])

# In the tiny tokenizer, `he`, `the`, `ST`, `OP` and `STOP` are one token each.
QUESTIONS = [
    ("Answer:", ["a", "ab", "abc", "b"]),
    ("Answer:", ["no", "yes", "no", "Yes", " yes", "yes ", ""]),
    ("Ends in blanks \n ", ["the", "é日本", "\nx"]),
    ("It merges: ST", ["OP now", "X", "OPX!"]),
    ("Alone", ["a whole sentence, as an ending of HellaSwag's is."]),
    ("Lengths", ["q", "a rather longer one", "middling"]),
]


def likelihood(model, context, continuation, *, special=True):
    """With transformers' tokenizer and model, and one forward pass for each choice."""
    tokenizer, stripped = oracle.reference_tokenizer(str(model)), context.rstrip()
    before = tokenizer.encode(stripped, add_special_tokens=special)
    own = tokenizer.encode(context + continuation, add_special_tokens=special)[len(before) :]
    return float(oracle.logits_along(model, before, own).double().log_softmax(dim=1)[range(len(own)), own].sum())


def softmax(scores):
    weights = [math.exp(each - max(scores)) for each in scores]
    return [each / sum(weights) for each in weights]


def choices_of(record):
    """Its distinct choices in order, or else its error."""
    return record["error"]["message"] if record["error"] else list(record["label_probs"])


@pytest.mark.parametrize(("scoring", "delimiter"), [("likelihood", None), ("likelihood-per-char", "\n"), (None, "")])
def test_a_choice_has_the_sum_of_its_tokens_logprobs(job, scoring, delimiter):
    rows = [{"prompt": q, "choices": [each for each in own if each or delimiter != ""]} for q, own in QUESTIONS]
    if scoring is None:
        rows = [row | {"label_scoring": "likelihood", "label_delimiter": delimiter} for row in rows]
    options = {"label_scoring": scoring, "label_delimiter": delimiter} if scoring else {}
    for row, record in zip(rows, answers(job, rows, raw=True, **FIELD, **options), strict=True):
        choices, between = row["choices"], " " if delimiter is None else delimiter
        expected = merits = [likelihood(job.model, row["prompt"], between + each) for each in choices]
        if scoring == "likelihood-per-char":
            merits = [own / len(each) if each else -math.inf for own, each in zip(expected, choices, strict=True)]
        assert record["choice_logprobs"] == pytest.approx(expected, abs=1e-3)
        assert record["label_logprobs"] == pytest.approx(dict(zip(choices, expected, strict=True)), abs=1e-3)
        assert record["choice_probs"] == pytest.approx(softmax(merits), abs=1e-3)
        assert sum(record["label_probs"].values()) == pytest.approx(1)
        assert record["label_index"] == merits.index(max(merits))
        assert record["text"] == record["label"] == choices[record["label_index"]]
    assert "may mean little" not in job.said()


def test_in_a_chat_only_words_of_the_assistants_are_followed_by_a_blank(job):
    asked, opened = [{"role": "user", "content": "Q"}], "<s><|user|>Q<|end|><|assistant|>"
    rows = [
        ({"prompt": "Q"}, opened),
        ({"prompt": opened}, opened),
        ({"prompt": f"{opened}So:"}, f"{opened}So: "),
        ({"messages": [*asked, {"role": "assistant", "content": "So:"}]}, f"{opened}So: "),
        ({"messages": [*asked, {"role": "assistant", "content": "So:\n"}]}, f"{opened}So:\n"),
        ({"prompt_token_ids": TOKENIZER.encode("Q:").ids}, "<s>Q: "),
    ]
    records = answers(job, [row for row, _ in rows], labels=["the", "x"], label_scoring="likelihood")
    for record, (_, context) in zip(records, rows, strict=True):
        expected = {each: likelihood(job.model, context, each, special=False) for each in ("the", "x")}
        assert record["label_logprobs"] == pytest.approx(expected, abs=1e-3)
        assert "label_index" not in record


def test_a_likelihood_follows_the_prompt_even_where_that_opens_the_thinking(job, tmp_path):
    job.model = talker(tmp_path / "model", ["<think>", "\n", "Hm", "</think>", "Yes"], template=OPENS_THINKING)
    (record,) = answers(job, [{"prompt": "Q", "choices": ["Yes", "Hm"]}], **LIKELIHOOD)
    assert (record["label"], "reasoning" in record) == ("Hm", False)


def test_each_prompt_of_a_request_has_its_own_continuations(job):
    request = completions(prompt=["A ST", "B\n"], labels=["OP x", "y"], label_scoring="likelihood", label_delimiter="")
    (record,) = answers(job, [request])
    for prompt, choice in zip(["A ST", "B\n"], body_of(record)["choices"], strict=True):
        expected = {each: likelihood(job.model, prompt, each) for each in ("OP x", "y")}
        assert choice["label_logprobs"] == pytest.approx(expected, abs=1e-3)
    (record,) = answers(job, [chat() | {"choices": ["a", "b", "a"]}], **LIKELIHOOD)
    assert len(body_of(record)["choices"][0]["choice_probs"]) == 3


def test_a_choice_that_the_harness_finds_no_tokens_for_does_not_win_by_that(job):
    rows = [{"prompt": "t", "choices": ["", "he", "x"]}]
    (record,) = answers(job, rows, raw=True, label_delimiter="", **LIKELIHOOD)
    after = oracle.logits_along(job.model, TOKENIZER.encode("t").ids, [0])[0].log_softmax(dim=0)
    expected = [-9999, *(float(after[TOKENIZER.token_to_id(each)]) for each in ("he", "x"))]
    assert record["choice_logprobs"] == pytest.approx(expected, abs=1e-3)
    assert record["choice_probs"][0] == 0 != record["label_index"]


def test_likelihoods_have_no_floor_and_the_first_of_equals_is_picked(job, script):
    script({})  # every letter is as unlikely as any other
    (record,) = answers(job, [{"prompt": "Q", "choices": ["a" * 401, "b" * 400, "c" * 400, "b" * 400]}], **LIKELIHOOD)
    assert record["label_index"] == 1
    assert record["choice_logprobs"][0] < record["choice_logprobs"][1] < -9999
    assert record["choice_probs"] == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3])


def test_the_prompt_and_what_choices_share_are_computed_once(job):
    answers(job, [{"prompt": "x" * 50, "choices": ["abcd", "abxy", "q", "abcd"]}], raw=True, **LIKELIHOOD)
    assert job.ended.computed_prompt_tokens == 1 + 50 + len(" abc") + len("x")


def test_by_default_choices_are_weighed_as_labels_are(job):
    (labelled,) = answers(job, [{"prompt": "Q", "labels": ["b", "a", "ab"]}])
    rows = [["b", "b", "", "a", "ab", "a"], ["only"]]
    record, single = answers(job, [{"prompt": "Q", "labels": each} for each in rows], labels_field="labels")
    by_label = labelled["label_logprobs"] | {"": -9999}
    assert record["choice_logprobs"] == [by_label[each] for each in rows[0]]
    assert record["label_probs"] == pytest.approx(labelled["label_probs"] | {"": 0})
    assert record["label_index"] == rows[0].index(labelled["label"])
    assert (single["label_index"], single["choice_probs"]) == (0, [1.0])
    assert "with --label-scoring likelihood" in job.said()


def test_a_prompt_is_cut_to_leave_room_for_its_longest_choice(job):
    rows = [{"q": "abcdefghij" * 9, "choices": ["x" * 20, "y"]}, {"q": "a", "choices": ["x" * 64, "y"]}]
    options = LIKELIHOOD | {"template": "{{ q }}:\n", "raw": True, "max_model_len": 64}
    long_prompt, long_choice = map(choices_of, answers(job, rows, **options))
    assert "--truncate left" in long_prompt
    assert "a label needs 66 tokens" in long_choice
    record, _ = answers(job, rows, truncate="left", **options)
    assert 64 - 24 <= record["prompt_tokens"] <= 64 - 22
    kept = rows[0]["q"][record["truncated_tokens"] :]
    expected = [likelihood(job.model, f"{kept}:\n", f" {each}") for each in rows[0]["choices"]]
    assert record["choice_logprobs"] == pytest.approx(expected, abs=1e-3)


def write_csv(job, *rows):
    with (job.folder / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return "in.csv"


def test_a_cell_may_spell_the_list(job):
    cells = ['["a", "b, c"]', "['a', \"it's\"]", "['a' 'b'\n 'c']", "[1, 2.5, True]"]
    table = write_csv(job, ["Prompt", "Choices"], *(["Q", each] for each in cells))
    expected = [["a", "b, c"], ["a", "it's"], ["a", "b", "c"], ["1", "2.5", "true"]]
    assert list(map(choices_of, job.fake_run(table, **LIKELIHOOD))) == expected


def test_choices_may_lie_inside_a_column(job):
    values = [
        {"text": ["a", "b"], "label": ["A", "B"]},
        [{"text": "a", "label": "A"}, {"text": "b", "label": "B"}],
        "{'text': array(['a', 'b'], dtype=object), 'label': array(['A', 'B'], dtype=object)}",
    ]
    job.write([{"prompt": "Q", "choices": each} for each in values])
    assert list(map(choices_of, job.fake_run(labels_field="choices.text"))) == [["a", "b"]] * 3


def test_each_choice_may_have_a_column(job):
    table = write_csv(job, ["prompt", *"ABC"], ["Q", "007", "[1]", "c"], ["Q", "a", "b", ""], ["Q", "", "b", "c"])
    records = job.fake_run(table, labels_field=list("ABC"))
    assert list(map(choices_of, records)) == [["007", "[1]", "c"], ["a", "b"], ["", "b", "c"]]


def test_a_workbooks_choices_are_as_its_cells_show_them(job):
    with xlsxwriter.Workbook(job.folder / "in.xlsx") as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([["prompt", *"ABC"], ["Q", 8, True], ["Q", "a", "b"]]):
            sheet.write_row(number, 0, row)
        sheet.write_number("D2", 0.15, book.add_format({"num_format": "0%"}))
        sheet.write_formula("D3", "=1/0", value="#DIV/0!")
    shown, faulty = job.fake_run("in.xlsx", labels_field=list("ABC"))
    assert (choices_of(shown), faulty["error"]["code"]) == (["8", "true", "15%"], "invalid_cell")


def test_parquet_gives_numbers_and_gets_typed_columns_even_from_errors(job):
    pq.write_table(pa.table({"prompt": ["Q", "Q"], "choices": [None, [3, 12]]}), job.folder / "in.parquet")
    job.fake_run("in.parquet", output="out.parquet", **LIKELIHOOD)
    table = pq.read_table(job.folder / "out.parquet")
    bad, good = table.to_pylist()
    assert bad.items() >= NULLS.items()
    assert good["label"] == ["3", "12"][good["label_index"]]
    assert table.schema.field("label_index").type == pa.int64()
    assert (
        table.schema.field("choice_logprobs").type == table.schema.field("choice_probs").type == pa.list_(pa.float64())
    )


FAULTS = [
    (None, "missing_choices", "Fill it in"),
    ([], "missing_choices", "Fill it in"),
    (["", ""], "missing_choices", "Fill it in"),
    ("yes, no", "invalid_choices", 'Write it as ["yes", "no"]'),
    (7, "invalid_choices", "must be a list"),
    ("['a' 'b' ... 'z']", "invalid_choices", "Save the data as JSON Lines"),
    (["a", None], "invalid_choices", "choice 2 of `choices` is null"),
    (["a", ["b"]], "invalid_choices", "a text or a number"),
    (["a"] * 1025, "invalid_choices", "Keep at most 1,024"),
    (["a", "b" * 300_000], "invalid_choices", "Shorten them"),
    (["a", "b" * 6000], "invalid_setting", "too long to weigh"),
]


def test_a_bad_list_is_the_rows_error_until_it_is_mended(job):
    job.write([*({"prompt": "Q", "choices": value} for value, _, _ in FAULTS), "not JSON"])
    *records, unreadable = job.fake_run(**FIELD)
    assert unreadable.items() >= NULLS.items()
    for record, (_, code, said) in zip(records, FAULTS, strict=True):
        assert (record["error"]["code"], said in record["error"]["message"]) == (code, True)
        assert record.items() >= NULLS.items()
    job.write([{"prompt": "Q", "choices": '["yes", "no"]'}] * len(FAULTS))
    assert list(map(choices_of, job.fake_run(**FIELD))) == [["yes", "no"]] * len(FAULTS)


@pytest.mark.parametrize(
    "value",
    [{"label": ["A", "B"], "text": ["a", "b"]}, [{"n": 1, "is": "a"}, {"n": 2, "is": "b"}], {"A": "a", "B": "b"}],
)
def test_a_column_of_objects_is_refused_with_the_options_that_work(job, value):
    job.write([{"prompt": "Q", "choices": value}])
    with pytest.raises(Refusal, match="no row has a list of choices") as refused:
        job.fake_run(**FIELD)
    job.quick(*shlex.split(re.search(r"--labels-field [^(]*", str(refused.value))[0]))
    assert choices_of(job.records()[0]) == ["a", "b"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"labels_field": "options"}, "has `options`, which --labels-field names. Its columns are: prompt, choices"),
        ({"labels_field": "choices.text"}, "has `choices.text`, which --labels-field names"),
        ({"labels_field": "prompt,choices"}, "Give a --labels-field for each"),
        (FIELD | {"labels": ["a", "b"]}, "--labels-field and --label both say"),
        (FIELD | {"regex": "a"}, "--labels-field and --regex both say"),
        (FIELD | {"n": 2}, "not sampled"),
        (LIKELIHOOD | {"thinking_token_budget": 9}, "--thinking-token-budget cannot go with a likelihood"),
    ],
    ids=str,
)
def test_options_that_cannot_work_are_refused_before_the_model_loads(job, options, said):
    job.write([{"prompt": "Q", "choices": ["a", "b"]}])
    with pytest.raises(Refusal, match=re.escape(said)):
        job.fake_run(**options)
    assert not (job.folder / "out.jsonl").exists()


@pytest.mark.parametrize(
    ("row", "options", "said", "advised"),
    [
        (("A: ", "a"), LIKELIHOOD, "two blanks", {"label_delimiter": ""}),
        (("A:", " a"), LIKELIHOOD, "two blanks", {"label_delimiter": ""}),
        (("A:", "a"), {"label_scoring": "likelihood"}, "has no labels", FIELD),
        (("A:", "a"), FIELD | {"label_delimiter": " "}, "has no effect", LIKELIHOOD),
        (("A:", "a"), LIKELIHOOD | {"label_delimiter": "\\n"}, "not a newline", {"label_delimiter": "\n"}),
    ],
)
def test_likely_mistakes_are_warned_of(job, row, options, said, advised):
    job.write([{"prompt": row[0], "choices": [row[1], " b"]}])
    job.fake_run(raw=True, **options)
    assert said in job.said()
    job.fake_run(raw=True, overwrite=True, **options | advised)
    assert said not in job.said()


def test_a_retry_that_gives_labels_of_its_own_leaves_the_choices_out(job):
    job.write([{"prompt": "Q", "choices": ["a", "b"]}])
    job.run_inline("--labels-field", "choices")
    job.infer_inline("retry", job.output, "--finish-reason", "stop", "--label", "x", "--label", "y")
    (record,) = job.records()
    assert (choices_of(record), "label_index" in record) == (["x", "y"], False)


def test_a_trial_rehearses_the_jobs_own_continuations(job):
    job.write([{"prompt": "A:", "choices": ["the", ""]}])
    options = "--raw", "--labels-field", "choices", "--label-scoring", "likelihood"
    assert "The whole job" in job.infer_inline("try", job.input.name, "--model", job.model, *options).stdout


def test_check_shows_the_first_rows_continuations(job):
    job.write([{"prompt": "A:\n", "choices": ["the", "x"]}, {"prompt": "B", "choices": ["other"]}])
    options = "--raw", "--labels-field", "choices", "--label-scoring", "likelihood"
    shown = job.infer_inline("check", job.input.name, "--model", job.model, *options).stdout
    assert re.search(r"'the' +'\\n' \(\d+\), ' ' \(\d+\), 'the' \(\d+\)\n", shown)
    assert "'other'" not in shown
