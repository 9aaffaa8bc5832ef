"""Tables for notebooks."""

from collections.abc import Iterable, Sequence
from html import escape


def html_table(title: str, rows: Iterable[Sequence[object]], remarks: Iterable[str] = ()) -> str:
    """A titled table with a list of remarks under it. All text is escaped."""
    cell = '<td style="text-align:left">{}</td>'
    body = "".join(
        "<tr>" + "".join(cell.format(escape(str(each))) for each in row) + "</tr>" for row in rows
    )
    after = "".join(f"<li>{escape(remark)}</li>" for remark in remarks)
    return f"<b>{escape(title)}</b><table>{body}</table><ul>{after}</ul>"
