"""The column types that Parquet inputs declare, carried as text from the reader to the writer."""

import base64
from collections.abc import Iterator

import pyarrow as pa

DEEPEST_TYPE = 24  # levels. Arrow's readers stop at 64, and Parquet spends two levels of its own on each list
JSON_TEXT = pa.json_()


def describe(schema: pa.Schema, text_columns: frozenset[str]) -> str:
    columns = pa.schema([(field.name, _writable(field.type, field.name in text_columns)) for field in schema])
    return base64.b64encode(columns.serialize()).decode()


def declared_types(descriptions: list[str | None]) -> dict[str, pa.DataType]:
    """A type for each column, but for those on which the files cannot agree."""
    found: dict[str, list[pa.DataType]] = {}
    for description in dict.fromkeys(filter(None, descriptions)):
        for field in pa.ipc.read_schema(pa.py_buffer(base64.b64decode(description))):
            found.setdefault(field.name, []).append(field.type)
    return {name: common for name, types in found.items() if (common := _common(types)) is not None}


def is_bytes(type_: pa.DataType) -> bool:
    return type_ in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(type_)


def is_string(type_: pa.DataType) -> bool:
    return type_ in (pa.string(), pa.large_string(), pa.string_view())


def is_list(type_: pa.DataType) -> bool:
    kinds = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
    return isinstance(type_, kinds) and not pa.types.is_map(type_)


def nested_types(type_: pa.DataType) -> Iterator[pa.DataType]:
    """The type, and every type inside it."""
    yield type_
    for index in range(type_.num_fields):
        yield from nested_types(type_.field(index).type)


def _common(types: list[pa.DataType]) -> pa.DataType | None:
    distinct = list(dict.fromkeys(type_ for type_ in types if not pa.types.is_null(type_)))
    if len(distinct) <= 1:
        return distinct[0] if distinct else None
    # Arrow would promote strings to bytes, and they would then be taken for base64.
    if any(is_bytes(inner) for type_ in distinct for inner in nested_types(type_)):
        return None
    try:
        schemas = [pa.schema([("column", type_)]) for type_ in distinct]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def _writable(type_: pa.DataType, text: bool, depth: int = 0) -> pa.DataType:
    """The nearest type that takes nulls anywhere, and that every supported pyarrow can write and read back."""

    def inner(child: pa.DataType) -> pa.DataType:
        return _writable(child, text, depth + 1)

    if isinstance(type_, pa.JsonType) or (depth >= DEEPEST_TYPE and type_.num_fields):
        return JSON_TEXT
    if isinstance(type_, pa.BaseExtensionType):
        return type_ if isinstance(type_, pa.UuidType) else _writable(type_.storage_type, text, depth)
    if pa.types.is_dictionary(type_):  # pyarrow 20 cannot read one inside a struct across row groups
        return inner(type_.value_type)
    if pa.types.is_struct(type_):
        return pa.struct([(field.name, inner(field.type)) for field in type_])
    if pa.types.is_map(type_):
        return pa.map_(inner(type_.key_type), inner(type_.item_type))
    if is_list(type_):
        return (pa.large_list if pa.types.is_large_list(type_) else pa.list_)(inner(type_.value_type))
    if pa.types.is_string_view(type_) or (text and is_bytes(type_)):
        return pa.string()
    return pa.binary() if pa.types.is_binary_view(type_) else type_
