"""Makes a message's nouns and verbs agree with its counts."""


def plural(count: int, one: str, many: str = "") -> str:
    """Such as "1 row" and "2,000 rows". Give `many` where an s will not do: `plural(n, "row is", "rows are")`."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def out_of(count: int, total: int, noun: str) -> str:
    """Such as "1 of 3 rows is" and "2 of 3 rows are"."""
    return f"{count:,} of {plural(total, noun)} {'is' if 1 in (count, total) else 'are'}"
