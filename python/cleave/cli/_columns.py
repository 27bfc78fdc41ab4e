"""Prints columns of text with tabs between them."""

import csv
import io
import sys


def quoted(cells: list[str]) -> list[str]:
    """As cells of a line with tabs. Few need quotes, so all are checked at once."""

    def quote(cell: str) -> str:
        line = io.StringIO()
        csv.writer(line, delimiter="\t", lineterminator="\n").writerow([cell])
        return line.getvalue()[:-1]

    def is_plain(text: str) -> bool:
        return not ('"' in text or "\t" in text or "\n" in text or "\r" in text)

    if is_plain("".join(cells)):
        return cells
    return [cell if is_plain(cell) else quote(cell) for cell in cells]


def print_columns(columns: list[list[str]]) -> None:
    lines = map("\t".join, zip(*columns, strict=True)) if columns[1:] else columns[0]
    sys.stdout.write("\n".join([*lines, ""]))
