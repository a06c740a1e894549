"""A file as people save it gives the results of a clean one, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import struct
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infer.engine.core.errors import Refusal
from infer.jobs.formats import json_stream, reader_for, streams
from infer.jobs.formats.detect import format_of
from infer.jobs.formats.interface import InputFile
from infer.jobs.inputs import extents
from support.command import Workplace

SAMPLES = Path(__file__).parents[3] / "sample_data"
ROWS = [
    {"id": "007", "prompt": 'Say "hi", then; stop | go\tnow', "max_tokens": 3},
    {"id": "1e3", "prompt": "Two lines,\nof café 😀 {[", "max_tokens": 5},
    {"id": "NA", "prompt": "plain", "max_tokens": 2},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([rows[0].keys(), *map(dict.values, rows)])
    return text.getvalue()


def parquet(rows=ROWS):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue()


def renamed(*names):
    return [dict(zip(names, row.values(), strict=True)) for row in ROWS]


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def pzstd(data):
    """pzstd puts a skippable frame, which holds the size, before each frame."""
    return struct.pack("<3I", 0x184D2A50, 4, len(zstd(data))) + zstd(data)


def run(job, name, content, **options):
    (job.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    os.utime(job.folder / name, (0, 0))
    return job.fake_run(name, **options)


def answers(records):
    return [(record["id"], record["text"], record["prompt_tokens"], record["error"]) for record in records]


def problems(records):
    return [record["error"] and record["error"]["message"].partition(":")[0] for record in records]


@pytest.fixture(scope="module")
def clean(tmp_path_factory, tiny):
    found = answers(run(Workplace(tmp_path_factory.mktemp("clean"), tiny), "in.jsonl", JSONL))
    assert [(id_, len(text), error) for id_, text, _, error in found] == [
        (r["id"], r["max_tokens"], None) for r in ROWS
    ]
    return found


CSV = table()
HALVES = [JSONL.encode()[:70], JSONL.encode()[70:]]
VARIANTS = {
    "array.json": json.dumps(ROWS),
    "array-indented.json": json.dumps(ROWS, indent=2),
    "array-crlf-utf16.json": json.dumps(ROWS, indent=2).replace("\n", "\r\n").encode("utf-16"),
    "array-unmarked-utf16.json": json.dumps(ROWS).encode("utf-16-le"),
    "array-bom.jsonl": "\ufeff" + json.dumps(ROWS),
    "array-trailing-comma.json": "[\n" + JSONL.replace("}\n", "},\n") + "]",
    "indented.jsonl": "\n".join(json.dumps(row, indent=4) for row in ROWS),
    "indented-last.jsonl": "\n".join([*map(json.dumps, ROWS[:2]), json.dumps(ROWS[2], indent=1)]),
    "one-line.jsonl": "".join(map(json.dumps, ROWS)),
    "commas.jsonl": JSONL.replace("}\n", "},\n"),
    "lines.json": JSONL,
    "capitals.JSONL": "".join(json.dumps(row) + "\n" for row in renamed("ID", "Prompt", "maxTokens")),
    "numbers-as-text.jsonl": "".join(json.dumps(row | {"max_tokens": f"{row['max_tokens']}"}) + "\n" for row in ROWS),
    "in.jsonl.gz": gzip.compress(JSONL.encode()),
    "joined.jsonl.GZ": b"".join(map(gzip.compress, HALVES)),
    "joined.jsonl.zst": b"".join(map(zstd, HALVES)),
    "pzstd.jsonl": b"".join(map(pzstd, HALVES)),
    "in.jsonl.bz2": bz2.compress(JSONL.encode()),
    "joined.jsonl.bz2": b"".join(map(bz2.compress, [HALVES[0], b"", HALVES[1]])),
    "joined.jsonl.xz": b"".join(map(lzma.compress, HALVES)),
    "padded.jsonl.xz": b"".join(lzma.compress(half) + bytes(4) for half in HALVES),
    "long-padding.jsonl.xz": b"".join(lzma.compress(half) + bytes(2**15) for half in HALVES),
    "in.csv.xz": lzma.compress(CSV.encode("utf-16")),
    "packed.jsonl": gzip.compress(JSONL.encode()),
    "unpacked.jsonl.gz": JSONL,
    "in.parquet": parquet(),
    "capitals.PARQUET": parquet(renamed("Id", "PROMPT", "Max Tokens")),
    "bytes.parquet": parquet(
        [row | {"Prompt": row["Prompt"].encode()} for row in renamed("id", "Prompt", "max_tokens")]
    ),
    "in.parquet.gz": gzip.compress(parquet()),
    "parquet.jsonl": parquet(),
    "in.csv": CSV,
    "bom-crlf.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "no-last-newline.csv": CSV.rstrip(),
    "blank-rows.csv": "\n" + CSV.replace("NA,", "  \n\n,,\nNA,") + ",,\n\n",
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "bars.csv": table(delimiter="|"),
    "in.tsv": table(delimiter="\t"),
    "commas.tsv": CSV,
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "padded.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Prompts for March,,\n,,\n" + CSV,
    "title-with-commas.csv": "Prompts, March, week 2, final\n" + table(delimiter=";"),
    "title-like-the-column.csv": "Prompt\n\n" + CSV,
    "title-like-the-column-in-a-sheet.csv": "Messages,,\n" + CSV,
    "comments.csv": '# Exported: today, at 12, by "cron\n# Source: here\n' + CSV,
    "two-headers.csv": "Details,,Limits\n" + CSV,
    "header-words.csv": table(renamed("ID ", " Prompt", "Max Tokens")),
    "trailing-separator.csv": table([row | {"": ""} for row in ROWS]),
    "pandas.csv": table([{"": at} | row | {"max_tokens": float(row["max_tokens"])} for at, row in enumerate(ROWS)]),
    "joined.csv": "\ufeff" + table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "excel-unicode.txt": table(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "json.txt": JSONL,
    "no-extension": CSV,
    "title-and-no-extension": "Prompts for March\n\n" + CSV,
    "other-extension.dat": json.dumps(ROWS, indent=1),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_every_ordinary_variant_gives_the_clean_files_results(job, clean, name):
    assert answers(run(job, name, VARIANTS[name])) == clean


@pytest.mark.parametrize("name", ["array.json", "indented.jsonl", "joined.jsonl.zst", "title.csv", "in.parquet.gz"])
def test_every_format_resumes_in_its_middle(job, clean, name, monkeypatch, prompts):
    monkeypatch.setattr(extents, "EXTENT_ROWS", 1)
    assert answers(run(job, name, VARIANTS[name], limit=2)) == clean[:2]
    assert answers(job.fake_run(name)) == clean
    assert len(prompts) == 3


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", " \r\n\r\n").encode("utf-16"),
        lambda text: gzip.compress(text.rstrip().encode()),
    ],
)
def test_text_has_a_prompt_on_each_line(job, save):
    lines = ["Be clear, prompt, and kind", '"Quoted"', "  indented é", "null", "[1] A note, on this"]
    records = run(job, "in.txt", save("\n".join(lines) + "\n"))
    assert [record["input"] for record in records] == [{"prompt": line} for line in lines]


@pytest.mark.parametrize(
    ("content", "encoding", "prompt"),
    [
        (b"BZh9 opens like bzip2", None, "BZh9 opens like bzip2"),
        (b"\x28\xb5\x2f\xfd\x00\xa8\x09\0\0a", None, "a"),  # zstd --long=31
        ("一个问题".encode("utf-16-le"), "utf-16-le", "一个问题"),  # its first byte is zero, as in big-endian Latin
        ("Hello".encode("utf-16-be"), "utf-16", "Hello"),
    ],
)
def test_a_files_first_bytes_do_not_mislead(job, content, encoding, prompt):
    assert [record["input"] for record in run(job, "in.txt", content, encoding=encoding)] == [{"prompt": prompt}]


def test_cells_come_back_as_typed(job):
    (record,) = run(job, "in.csv", "ID;Prompt;zip;price;;note;when\n007;Hi;01234;1,50;x;; 1/2 \n")
    typed = {"ID": "007", "Prompt": "Hi", "zip": "01234", "price": "1,50", "column_5": "x", "note": None}
    assert (record["id"], record["input"]) == ("007", typed | {"when": " 1/2 "})


def test_a_table_may_hold_settings_and_chats(job, prompts):
    chat = [{"role": "user", "content": "It's"}]
    rows = [
        {"messages": json.dumps(chat), "temperature": "0,7", "n": "2", "ignore_eos": "TRUE", "stop": '["zzz"]'},
        {"messages": repr(chat), "temperature": ".7", "n": "2.0", "ignore_eos": "true", "stop": "['zzz']"},
        {"messages": repr(chat), "temperature": "", "n": "1.000", "ignore_eos": "", "stop": ""},
    ]
    first, second, third = run(job, "in.csv", table([row | {"seed": 3} for row in rows]))
    typed = {"messages": chat, "temperature": 0.7, "n": 2, "stop": ["zzz"], "seed": 3}
    (expected,) = run(job, "in.jsonl", json.dumps(typed), output="typed.jsonl")
    assert first["samples"] == second["samples"] == expected["samples"]
    assert "n must be a whole number from 1 to 16,384, not '1.000'" in third["error"]["message"]


@pytest.mark.parametrize(
    ("name", "content", "expected", "notice"),
    [
        ("one.csv", 'prompt\nHello, world\n"a, b"\n"Hi" he said\n', ["Hello, world", "a, b", '"Hi" he said'], "line 4"),
        (
            "bare.tsv",
            'id\tprompt\n1\t"Hi" he said\n2\t"open\n3\t5" nail\n',
            ['"Hi" he said', '"open', '5" nail'],
            "kept",
        ),
        ("taken.tsv", 'id\tprompt\n1\t"a\n2\tb"\n', ["a\n2\tb"], "line 2 opens a quote that takes in the next"),
        ("odd.tsv", 'name\tprompt\nann\t"a\nbob\t"b" is 5"\n', ['"a', '"b" is 5"'], "kept"),
        ("inches.tsv", 'prompt\tsize\n"Open\t6"\n', ['"Open'], "kept"),
        ("empty.csv", "id,prompt\n1,a\n,\n3,c\n", ["a", "c"], "line 3 has only empty cells"),
        ("null.csv", 'prompt\na\n""\n\nc\n', ["a", None, "c"], ""),
        ("taken.csv", 'id,prompt\n1,"a\n2,he is 5"\n', ["a\n2,he is 5"], "takes in the next lines"),
        ("short.csv", "prompt,topic\nHi\n", ["Hi"], "line 2 has fewer cells"),
        ("title.csv", "Report\n\nprompt\nHi\n", ["Hi"], "the header is line 3"),
        ("named.csv", 'prompt,"name, in full"\n  Hi,x\n', ["  Hi"], ""),
        ("one.txt", "Be clear, prompt, and kind\n", ["Be clear, prompt, and kind"], ""),
        ("word.csv", "id,prompt\n1,prompt\n2,x\n", ["prompt", "x"], ""),
    ],
)
def test_an_ambiguous_table_is_read_as_meant_with_a_notice(job, name, content, expected, notice):
    assert [record["input"]["prompt"] for record in run(job, name, content)] == expected
    assert notice in job.said()


PIECES = ["Hi", " ", "\n", '"', ", ", "; ", "Be clear; prompt; kind", "\nprompt\n", "\nid,prompt,messages\n1,2,3\n"]
PIECES += ["\n| prompt | messages |\n| a | b |\n", "A line\n" * 120, "# note"]


@pytest.mark.parametrize("name", ["in.csv", "no-extension"])
@pytest.mark.parametrize("seeds", [range(80), pytest.param(range(80, 300), marks=pytest.mark.slow)], ids=str)
def test_no_text_in_a_tables_cells_changes_how_it_is_read(tmp_path, name, seeds):
    file = InputFile(name, str(tmp_path / name), prompt_columns=("prompt", "messages"))
    for seed in seeds:
        rng = random.Random(seed)
        columns = rng.choice([["prompt"], ["id", "prompt"], ["prompt", "id", "note"]])
        rows = [
            {column: "".join(rng.sample(["x", *rng.choices(PIECES, k=2)], 3)) for column in columns}
            for _ in range(rng.randint(1, 4))
        ]
        dialect = {"delimiter": rng.choice(",;\t"), "quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])}
        (tmp_path / name).write_text(table(rows, **dialect))
        found = file._replace(format=format_of(file))
        assert [json.loads(row.data) for row in reader_for(found.format).read(found, 0)] == rows, seed


def test_a_bad_row_of_a_table_spoils_only_itself(job):
    records = run(job, "in.csv", b'id,prompt\n1,"a\nb"\n2,Hello, world\n3,"x" y\n4,caf\xe9\n5,\n6,ok\n7,"torn')
    assert problems(records) == [None, *(f"in.csv line {n}" for n in (4, 5, 6, 7)), None, "in.csv line 9"]
    codes = [record["error"]["code"] for record in records if record["error"]]
    assert codes == ["invalid_csv", "invalid_csv", "invalid_utf8", "missing_prompt", "invalid_csv"]
    assert "3 cells, and the header has 2" in records[1]["error"]["message"]


def test_a_row_of_a_table_that_is_still_being_written_is_waited_for(job):
    (job.folder / "in.csv").write_text('id,prompt\n1,a\n2,"half')
    assert len(job.fake_run("in.csv")) == 1
    assert "waiting for in.csv line 3" in job.ended.message


def test_another_encoding_is_read_once_it_is_named(job):
    content = "prompt\ncafé “x”\n".encode("cp1252")
    with pytest.raises(Refusal, match=r"line 2: it is not UTF-8.*--encoding"):
        run(job, "in.csv", content)
    assert run(job, "in.csv", content, encoding="windows-1252")[0]["input"] == {"prompt": "café “x”"}
    assert "looks like UTF-8" not in job.said()
    run(job, "other.csv", "prompt\ncafé\n", encoding="cp1252", output="other.jsonl")
    assert "other.csv looks like UTF-8, but is read as cp1252" in job.said()


def test_a_bad_row_of_an_array_spoils_only_itself(job):
    records = run(job, "in.json", '[\n"a",\nnull,\n{\n"prompt": \'b\'\n},\n[1], {"prompt": "c"}\n]')
    assert problems(records) == [None, "in.json line 3", "in.json line 4", "in.json line 7", None]


NULS = [pytest.param("\0" * count, id=f"{count} NULs") for count in (1, 2, 3, 4, 8, 4096)]


@pytest.mark.parametrize(
    "first", ['{"prompt": "torn', "[1]", '["a", "b"]', "[", "{", "// exported", "```jsonl", *NULS, "{" + "\0" * 9]
)
def test_json_lines_read_on_past_a_bad_first_line(job, clean, first):
    records = run(job, "in.jsonl", f"{first}\n{JSONL}")
    assert problems(records)[0] == "in.jsonl line 1"
    assert answers(records[1:]) == clean


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_an_array_is_split_alike_wherever_its_chunks_end(size):
    values = [*ROWS, 'a\\"]', 12345, None, [[], {}], {"a": {"b": ["}"]}}]
    content = io.BytesIO(("\ufeff" + json.dumps(values, indent=1)).encode())
    rows = list(json_stream.Splitter(lambda _: content.read(size)).rows())
    assert [json.loads(row.data) for row in rows] == values
    assert [row.place for row in rows[:5]] == [2, 7, 12, 17, 18]


@pytest.mark.parametrize("dump", [json.dumps, lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows)])
def test_a_first_row_longer_than_the_detected_head_changes_nothing(job, dump):
    rows = [{"prompt": "a", "long": "x" * 2 * streams.BUFFER}, {"prompt": "b"}]
    assert [record["input"] for record in run(job, "in.json", dump(rows))] == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.json", json.dumps(ROWS).replace('"NA"', '"NA'), "line 1: the row that begins .* lacks a bracket"),
        ("in.json", json.dumps(ROWS).replace("5}", "5"), "nothing shows where the next row begins"),
        ("in.json", json.dumps({"data": ROWS}), "Its columns are: data. If its rows are inside"),
        ("in.csv", "Title\n\nkey;question\n1;Hi\n", r"Its columns are: key, question \(line 3\)"),
        ("in.csv", 'key,question\n1,"Define\nprompt\nplease"\n', "Its columns are: key, question"),
        ("in.csv", "What is this?\n", "If it has no header"),
        ("in.csv", "id,prompt\n1,a\nprompt,id\nb,2\n", "line 3 is the header of another table"),
        ("in.csv", "prompt,a,a\nHi,1,2\n", "2 columns named 'a'"),
        ("in.csv", b"PK\3\4" + bytes(50), "zip file"),
        ("in.txt", "key,question\n1,Hi\n", "--input-format text"),
        ("in.txt", bytes(range(256)).replace(b"\n", b"") * 8, "not text"),
        ("in.json", json.dumps({"id": {"0": 1, "1": 2}, "prompt": {"0": "a", "1": "b"}}), "orient='records'"),
        pytest.param("in.json", json.dumps({"prompt": dict.fromkeys(range(50_000), "a")}), "orient=", id="long"),
        ("in.txt", "\n<!DOCTYPE html>\n<title>Sign in</title>\n", "a web page"),
        ("in.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("in.log", "A line\n", "cannot tell the format"),
        ("in.md", "A line\n", "is a document"),
        ("in.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "compressed data is cut short"),
        ("in.jsonl.zst", zstd(JSONL.encode())[:-5], "compressed data is cut short"),
        ("in.jsonl.zst", b"".join(map(zstd, HALVES))[:-5], "compressed data is cut short"),
        ("in.jsonl.bz2", bz2.compress(JSONL.encode())[:-5], "compressed data is cut short"),
        ("in.jsonl.xz", lzma.compress(JSONL.encode())[:-5], "compressed data is cut short"),
        ("in.jsonl.bz2", bz2.compress(JSONL.encode()) + bz2.compress(JSONL.encode())[1:], "cut short or damaged"),
        ("in.jsonl.xz", lzma.compress(JSONL.encode()) + lzma.compress(JSONL.encode())[1:], "cut short or damaged"),
    ],
)
def test_a_file_that_cannot_be_read_for_sure_is_refused_with_the_cause(job, name, content, message):
    with pytest.raises(Refusal, match=message):
        run(job, name, content)
    assert os.listdir(job.folder) == [name]


@pytest.mark.parametrize("compress", [gzip.compress, zstd, bz2.compress, lzma.compress], ids=["gz", "zst", "bz2", "xz"])
def test_damage_to_a_later_compressed_stream_never_loses_rows_in_silence(tmp_path, compress):
    first, *later = (compress(line) for line in JSONL.encode().splitlines(keepends=True))
    rest = b"".join(later)
    flipped = [rest[:at] + bytes([rest[at] ^ 0x55]) + rest[at + 1 :] for at in range(len(rest))]
    zeroed = [bytes(size) + rest[size:] for size in range(1, len(later[0]) // 2)]
    cut = [rest[:size] for size in range(1, len(later[0]))]
    file = InputFile("in.jsonl", str(tmp_path / "in.jsonl"))

    def is_whole_or_refused(damaged):
        Path(file.location).write_bytes(first + damaged)
        try:
            with streams.decompressed(file) as stream:
                return len(stream.read()) == len(JSONL.encode())  # not every byte is under a checksum
        except Refusal as refusal:
            return "cut short or damaged" in str(refusal)

    assert [damaged for damaged in (*flipped, *zeroed, *cut) if not is_whole_or_refused(damaged)] == []


@pytest.mark.parametrize("first", ["key,question", "<html> means what?"])
def test_the_format_can_be_named(job, first):
    records = run(job, "in.md", first + "\n{}\n", input_format="text")
    assert [record["input"]["prompt"] for record in records] == [first, "{}"]


@pytest.mark.parametrize("first", ['{"a": 1} as YAML, please', '["b", "a"]: sort this'])
def test_a_prompt_in_a_text_file_may_open_with_json(job, first):
    assert [record["input"]["prompt"] for record in run(job, "in.txt", f"{first}\nHi\n")] == [first, "Hi"]


@pytest.mark.parametrize("rows", [[{"logit_bias": {"5": 1}, "prompt": "a"}], [{"a": {"1": "x"}}, {"prompt": "b"}]])
def test_rows_may_open_with_an_object_of_numbers(job, rows):
    assert [record["input"] for record in run(job, "in.jsonl", "\n".join(map(json.dumps, rows)))] == rows


def test_the_two_formats_of_the_sample_prompts_give_the_same_answers(job):
    results = [job.fake_run(SAMPLES / f"prompts.{kind}", output=f"{kind}.jsonl") for kind in ("jsonl", "parquet")]
    assert answers(results[0]) == answers(results[1])
    assert not any(record["error"] for record in results[0])


def test_a_file_that_is_cut_short_just_now_does_not_let_overwrite_wipe_the_job(job, clean):
    whole = VARIANTS["in.jsonl.gz"]
    run(job, "in.jsonl.gz", whole)
    with pytest.raises(Refusal, match="cut short"):
        run(job, "in.jsonl.gz", whole[:-20], overwrite=True)
    assert answers(job.records("out.jsonl")) == clean


SAVED_ANEW = [
    lambda text: text.encode("utf-8-sig"),
    lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    lambda text: f"\n{text}\n \n".encode(),
    lambda text: zstd(text.rstrip().encode()),
]


@pytest.mark.parametrize("name", ["prompts.jsonl", "chats.json", "reviews.csv", "questions.txt", "openai_batch.jsonl"])
def test_each_sample_gives_the_same_records_however_it_is_saved(job, name):
    text = (SAMPLES / name).read_text()
    options = {"template": "{{ review }}"} if name.endswith(".csv") else {}
    options |= {"ignore_field": ["logprobs", "top_logprobs"]}  # which the fake engine has none of
    expected = [record.get("response") or record for record in run(job, name, text, **options)]
    assert len(expected) > job.ended.errors == 0
    for number, save in enumerate(SAVED_ANEW):
        records = run(job, name.upper(), save(text), output=f"{number}.jsonl", **options)
        assert [record.get("response") or record for record in records] == expected


@pytest.mark.slow
def test_the_reading_benchmark_runs():
    command = [sys.executable, SAMPLES.parent / "benchmarks" / "reading.py", "--gigabytes", "0.002"]
    assert subprocess.check_output(command, text=True).count("| 2,000 |") == 6
