"""Parquet rows in and records out, compared with fixed JSON text and with what pyarrow itself reads."""

import io
import json
import random
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infer.engine.core.errors import Refusal
from infer.jobs.core import json_values
from infer.jobs.formats import parquet_reader, parquet_writer
from infer.jobs.formats.interface import InputFile

NO_TEXT = frozenset()
JSON = pa.json_()


def save(path, columns, **options):
    pq.write_table(pa.table(columns), path, **options)
    return path


def read(path, skip=0, text=NO_TEXT):
    return list(parquet_reader.read(InputFile(path.name, str(path), text_columns=text), skip))


def column_types(path, text=NO_TEXT):
    return parquet_reader.column_types(InputFile(path.name, str(path), text_columns=text))


def record(row=None, **fields):
    answer = {"text": "x", "finish_reason": "stop", "stop_reason": None, "prompt_tokens": 1, "completion_tokens": 1}
    return {"index": 0, "id": None, **answer, "error": None, "input": row, **fields}


def file_of(records, types=(None,)):
    sink = io.BytesIO()
    parquet_writer.write(sink, lambda: map(json_values.dumps, records), list(types))
    return sink.getvalue()


def table_of(records, types=(None,)):
    return pq.ParquetFile(pa.BufferReader(file_of(records, types))).read(use_threads=False)


def through(*paths, extra=()):
    rows = [(path, json.loads(row.data)) for path in paths for row in read(path)]
    records = [record(row, id=row.get("id"), source={"file": path.name, "row": 1}) for path, row in rows]
    types = [column_types(path) for path in paths]
    return table_of([*records, *extra], types + [None] * bool(extra))


def column(table, name):
    return table["input"].combine_chunks().flatten()[table["input"].type.get_field_index(name)]


def one(value, type_):
    return pa.array([value, None], type_)


AS_JSON = [
    (one(True, pa.bool_()), "true"),
    (one(-128, pa.int8()), "-128"),
    (one(2**64 - 1, pa.uint64()), "18446744073709551615"),
    (one(np.float16(0.1), pa.float16()), "0.1"),
    (one(0.7, pa.float32()), "0.7"),
    (one(1e16, pa.float64()), "1e+16"),
    (one('é"\n\0', pa.string()), r'"é\"\n\u0000"'),
    (one("a", pa.large_string()), '"a"'),
    (one(b"\xff\0", pa.binary()), '"/wA="'),
    (one(b"\xff\0", pa.large_binary()), '"/wA="'),
    (one(b"\xff\0", pa.binary(2)), '"/wA="'),
    (one(Decimal("1E-9"), pa.decimal128(20, 10)), '"0.0000000010"'),
    (one(Decimal("9" * 60), pa.decimal256(60, 0)), f'"{"9" * 60}"'),
    (one(19782, pa.date32()), '"2024-02-29"'),
    (one(2932897, pa.date32()), '"+010000-01-01"'),
    (one(-719529, pa.date32()), '"-000001-12-31"'),
    (one(3_723_500, pa.time32("ms")), '"01:02:03.5"'),
    (one(1, pa.time64("ns")), '"00:00:00.000000001"'),
    (one(-1, pa.timestamp("ns")), '"1969-12-31T23:59:59.999999999"'),
    (one(0, pa.timestamp("us", "Asia/Tokyo")), '"1970-01-01T00:00:00Z"'),
    (one(-500, pa.duration("ms")), '"-PT0.5S"'),
    (one(90, pa.duration("s")), '"PT90S"'),
    (one([1, None], pa.large_list(pa.int16())), "[1,null]"),
    (one([("a", 1)], pa.map_(pa.string(), pa.int8())), '{"a":1}'),
    (one([(5, 0.7)], pa.map_(pa.int32(), pa.float32())), '{"5":0.7}'),
    (one([("a", 1), ("a", 2)], pa.map_(pa.string(), pa.int8())), '[["a",1],["a",2]]'),
    (one([(0.5, 1)], pa.map_(pa.float64(), pa.int8())), "[[0.5,1]]"),
    (pa.uuid().wrap_array(one(UUID(int=1).bytes, pa.binary(16))), '"00000000-0000-0000-0000-000000000001"'),
    (JSON.wrap_array(one('{"a":[1]}', pa.string())), '{"a":[1]}'),
]


@pytest.mark.parametrize(("array", "expected"), AS_JSON, ids=[str(array.type) for array, _ in AS_JSON])
def test_every_type_has_fixed_json_and_comes_back(tmp_path, array, expected):
    nested = pa.ListArray.from_arrays([0, 2, 2], pa.StructArray.from_arrays([array], ["x"]))
    path = save(tmp_path / "in.parquet", {"a": array, "b": nested})
    rows = [f'{{"a":{expected},"b":[{{"x":{expected}}},{{"x":null}}]}}', '{"a":null,"b":[]}']
    assert [row.data.decode() for row in read(path)] == rows
    assert [row.data.decode() for row in read(path, skip=1)] == rows[1:]
    output, original = through(path, extra=[record()]), pq.read_table(path)
    for name in "ab":
        assert column(output, name)[:2].equals(original[name].chunk(0))


def test_fixed_size_lists_and_required_fields_come_back_able_to_hold_nulls(tmp_path):
    schema = pa.schema([("v", pa.list_(pa.field("item", pa.float32(), nullable=False), 3))])
    path = save(tmp_path / "in.parquet", pa.table({"v": [[0.5, float("nan"), float("-inf")]]}, schema))
    assert read(path)[0].data == b'{"v":[0.5,null,null]}'
    assert column(through(path, extra=[record()]), "v").to_pylist() == [[0.5, None, None], None]


@pytest.mark.parametrize(
    ("type_", "value", "expected"),
    [(pa.string_view(), "a", "a"), (pa.binary_view(), b"a", "YQ=="), (pa.list_view(pa.int8()), [1], [1])],
)
def test_view_types_keep_their_values(tmp_path, type_, value, expected):
    try:
        path = save(tmp_path / "in.parquet", {"v": one(value, type_)})
    except pa.ArrowNotImplementedError:
        pytest.skip("this pyarrow cannot write the type")
    assert [json.loads(row.data)["v"] for row in read(path)] == [expected, None]
    assert column(through(path), "v").to_pylist() == [value, None]


def test_bytes_in_text_columns_are_text(tmp_path):
    path = save(tmp_path / "in.parquet", {"prompt": ["é".encode()], "blob": [b"a"]})
    text = frozenset({"prompt"})
    row = json.loads(read(path, text=text)[0].data)
    assert row == {"prompt": "é", "blob": "YQ=="}
    output = table_of([record(row)], [column_types(path, text)])
    assert output["input"].to_pylist() == [{"prompt": "é", "blob": b"a"}]


def test_a_bad_cell_or_a_long_row_spoils_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_reader, "LONGEST_ROW", 50)
    strings = pa.array([b"ok", b"\xff", b"\xfe", b"x" * 50, b"ok"]).view(pa.string())
    rows = read(save(tmp_path / "in.parquet", {"p": pa.ListArray.from_arrays(list(range(6)), strings)}))
    codes = [row.problem and row.problem.code for row in rows]
    assert codes == [None, "invalid_utf8", "invalid_utf8", "row_too_long", None]
    assert "column 'p'" in rows[1].problem.message
    assert rows[1].data != rows[2].data


def test_skipping_gives_the_tail_of_a_full_read(tmp_path):
    path = save(tmp_path / "in.parquet", {"n": range(250)}, row_group_size=100)
    for skip in (0, 1, 64, 99, 100, 170, 250, 300):
        assert [row[:2] for row in read(path, skip)] == [(n + 1, b'{"n":%d}' % n) for n in range(skip, 250)]


def test_a_damaged_row_group_is_refused_unless_it_is_skipped(tmp_path):
    options = {"row_group_size": 1, "compression": "none", "write_page_checksum": True, "write_statistics": False}
    path = save(tmp_path / "in.parquet", {"p": ["first", "second"]}, **options)
    path.write_bytes(path.read_bytes().replace(b"first", b"worst"))
    with pytest.raises(Refusal, match=r"in\.parquet.*damaged"):
        read(path)
    assert read(path, skip=1)[0].data == b'{"p":"second"}'


@pytest.mark.parametrize("call", [read, column_types])
def test_unreadable_files_are_refused_by_name(tmp_path, call):
    path = tmp_path / "in.parquet"
    with pytest.raises(Refusal, match=r"in\.parquet: No such file"):
        call(path)
    whole = save(path, pa.table([[1], [2]], names=["a", "a"])).read_bytes()
    for data, reason in [(whole, "named 'a'"), (whole[:-9], "cut short"), (b"", "not Parquet"), (b"{}\n", "not P")]:
        path.write_bytes(data)
        with pytest.raises(Refusal, match=rf"in\.parquet.*{reason}"):
            call(path)


def test_no_records_give_the_fixed_columns():
    table = table_of([])
    assert (table.num_rows, table.column_names) == (0, list(record()))


def test_late_fields_and_errors_share_one_schema(monkeypatch):
    monkeypatch.setattr(parquet_writer, "GROUP_ROWS", 2)
    sample = {"text": None, "finish_reason": "error", "stop_reason": None, "completion_tokens": 0}
    late = record({"a": 1}, error={"code": "c", "message": "m"}, token_ids=None, samples=[sample], novel=1.5)
    table = table_of([record()] * 5 + [late])
    assert table.to_pylist()[-1] == late
    assert table["token_ids"].type == pa.list_(pa.int64())
    assert table["samples"].type.value_type.field("text").type == pa.string()


def test_row_groups_are_bounded_in_rows_and_bytes(monkeypatch):
    monkeypatch.setattr(parquet_writer, "GROUP_ROWS", 3)
    monkeypatch.setattr(parquet_writer, "GROUP_BYTES", 1000)
    metadata = pq.read_metadata(pa.BufferReader(file_of([record()] * 4 + [record(text="x" * 2000), record()])))
    assert [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)] == [3, 1, 1, 1]


@pytest.mark.parametrize(
    ("ids", "stored"),
    [([1, None], [1, None]), (["a"], ["a"]), ([1, "a", None], ["1", "a", None]), ([10**20], [str(10**20)])],
)
def test_ids_keep_their_kind_unless_mixed(ids, stored):
    assert table_of([record(id=id_) for id_ in ids])["id"].to_pylist() == stored


def test_a_typed_id_keeps_its_type(tmp_path):
    ids = pa.array([2**64 - 1], pa.uint64())
    assert through(save(tmp_path / "in.parquet", {"id": ids}))["id"].chunk(0).equals(ids)


@pytest.mark.parametrize(
    ("values", "type_"),
    [
        ([1, 0.5], pa.float64()),
        ([2**53 + 1, 0.5], JSON),
        ([1, True], JSON),
        ([10**19], JSON),
        (["END", ["END"]], JSON),
        (["\ud800"], JSON),
        ([{}], JSON),
        ([[{"a": 1, "b": 1}], [{"a": 2, "b": "x"}]], pa.list_(pa.struct({"a": pa.int64(), "b": JSON}))),
        ([{"a": 1, "b": {str(n): n}} for n in range(300)], pa.struct({"a": pa.int64(), "b": JSON})),
    ],
)
def test_json_text_is_used_at_the_narrowest_level(values, type_):
    assert column(table_of([record({"v": value}) for value in values]), "v").type == type_


def test_files_with_differing_schemas_share_what_types_they_can(tmp_path):
    stamp, finer = pa.array([1], pa.timestamp("ms")), pa.array([1], pa.timestamp("ns"))
    first = save(tmp_path / "a.parquet", {"t": stamp, "s": [b"a"], "own": [b"a"], "shared": [b"a"]})
    second = save(tmp_path / "b.parquet", {"t": finer, "s": ["abcd"]})
    output = through(first, second, extra=[record({"shared": "abcd"}, source={"file": "c.jsonl", "row": 1})])
    assert column(output, "t").equals(pa.array([10**6, 1, None], pa.timestamp("ns")))
    assert column(output, "s").to_pylist() == ["YQ==", "abcd", None]
    assert column(output, "own").to_pylist() == [b"a", None, None]
    assert column(output, "shared").to_pylist() == ["YQ==", None, "abcd"]


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_errors_come_out_as_themselves_and_leave_no_footer(monkeypatch, error):
    monkeypatch.setattr(parquet_writer, "GROUP_ROWS", 1)
    data, sink = json_values.dumps(record()), io.BytesIO()

    class FailingSink:
        def write(self, data):
            raise error

    def failing_once_written():
        for _ in range(3):
            if sink.tell():
                raise error
            yield data

    for arguments in [(FailingSink(), lambda: iter([data])), (sink, failing_once_written)]:
        with pytest.raises(type(error)) as caught:
            parquet_writer.write(*arguments, [None])
        assert caught.value is error
    with pytest.raises(pa.ArrowInvalid):
        pq.read_metadata(pa.BufferReader(sink.getvalue()))


SCALARS = [[True, False], [0, -7, 2**53 + 1, -(2**63), 2**63, 10**30], [0.5, 3, 1e300], ["", "é\0", "1", "\ud800"]]
KEYS = ["a", "b", "A", "a.b", "", "list", "element", "é"] * 4 + ["\0", "\udfff"]


def random_value(rng, place):
    """The kind mostly follows from the place, so that many columns have one type and some do not."""
    if rng.random() < 0.1:
        return None
    layout = random.Random(ascii(place)) if rng.random() < 0.97 else rng
    kind = layout.randrange(8 if len(place) < 5 else 4)
    if kind < 4:
        return rng.choice(layout.sample(SCALARS[kind], 2))
    if kind < 6:
        return [random_value(rng, (*place, 0)) for _ in range(rng.randrange(3))]
    return {key: random_value(rng, (*place, key)) for key in layout.sample(KEYS, 3) if rng.random() < 0.8}


def assert_holds(stored, type_, value):
    if value is None:
        assert stored is None
    elif type_ == JSON:
        assert json.dumps(json.loads(stored)) == json.dumps(value)
    elif pa.types.is_struct(type_):
        assert value.keys() <= stored.keys()
        for field in type_:
            assert_holds(stored[field.name], field.type, value.get(field.name))
    elif pa.types.is_list(type_):
        for stored_item, item in zip(stored, value, strict=True):
            assert_holds(stored_item, type_.value_type, item)
    else:
        assert (stored, type(stored) is bool) == (value, type(value) is bool)


def assert_written_unchanged(records):
    table = table_of(records)
    for stored, original in zip(table.to_pylist(), records, strict=True):
        assert_holds(stored, pa.struct(list(table.schema)), original)


@pytest.mark.parametrize("seed", range(60))
def test_random_records_are_written_unchanged_and_repeatably(monkeypatch, seed):
    monkeypatch.setattr(parquet_writer, "GROUP_ROWS", 5)
    rng = random.Random(seed)
    rows = [{key: random_value(rng, (seed, key)) for key in "pqrs"} for _ in range(rng.randrange(1, 16))]
    records = [record(row, text=rng.choice(SCALARS[3])) for row in rows]
    assert_written_unchanged(records)
    assert file_of(records) == file_of(records)


@pytest.mark.parametrize("wrap", [lambda value: [value], lambda value: {"a": value}])
def test_deep_nesting_stays_readable(wrap):
    value = 1
    for _ in range(500):
        value = wrap(value)
    assert_written_unchanged([record({"deep": value})])


def test_categories_that_span_row_groups_can_be_read_back(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_writer, "GROUP_ROWS", 2)
    topics = ["a", "b", "c", None, "a"]
    path = save(tmp_path / "in.parquet", {"topic": pa.array(topics).dictionary_encode()})
    assert [json.loads(row.data)["topic"] for row in read(path)] == topics
    assert column(through(path), "topic").to_pylist() == topics
