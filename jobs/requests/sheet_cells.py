"""How the cells of a workbook's row reach a prompt. The row's record keeps them as they are."""

from collections.abc import Iterable

from infer.engine.core.errors import BadRow
from infer.jobs.core.column_names import Columns, folded
from infer.jobs.formats.interface import RawRow


class Percentage(float):
    """A template prints it as 15%, and computes with 0.15."""

    def __str__(self) -> str:
        return f"{self * 100:.15g}%"


def require_sound(raw: RawRow, used: Iterable[str]) -> None:
    """`used` are the columns that steer the model. A fault in another does no harm."""
    names = set(map(folded, used))
    for name, fault in (raw.faults or {}).items():
        if folded(name) in names:
            raise BadRow("invalid_cell", f"`{name}` {fault}")


def as_shown(raw: RawRow, columns: Columns) -> Columns:
    return columns | {name: Percentage(columns[name]) for name in raw.percentages}


def with_texts(fields: Columns, names: Iterable[str]) -> Columns:
    """A number or a flag that is the whole prompt is text, as it is in CSV."""
    texts = {name: str(fields[name]).lower() for name in names if isinstance(fields.get(name), int | float)}
    return fields | texts if texts else fields
