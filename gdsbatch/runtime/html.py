"""Tables and messages for notebooks. All text is escaped."""

import re
from collections.abc import Iterable, Sequence
from html import escape

# The tints are translucent, so that they suit light and dark themes.
_TINTS = {"Error": "#e5393540", "Warning": "#ffb30040", "Note": "#90909020"}
_BOX = "padding:4px 8px;margin:2px 0;line-height:1.4;white-space:pre-wrap"


def _text(value: object) -> str:
    """Bytes of a file's name that are not UTF-8 become question marks."""
    return escape(str(value).encode(errors="replace").decode())


def html_messages(kind: str, messages: Iterable[str]) -> str:
    """A tinted box for each message. `kind` is "Error", "Warning" or "Note"."""
    style = f"background:{_TINTS[kind]};{_BOX}"
    texts = (re.sub("`([^`]+)`", r"<code>\1</code>", _text(each)) for each in messages)
    return "".join(f'<div style="{style}"><b>{kind}:</b> {text}</div>' for text in texts)


def html_table(
    title: str,
    rows: Iterable[Sequence[object]],
    notes: Iterable[str] = (),
    warnings: Iterable[str] = (),
) -> str:
    """A titled table, with the warnings above it and the notes below."""
    cell = '<td style="text-align:left">{}</td>'
    body = "".join(
        "<tr>" + "".join(cell.format(_text(each)) for each in row) + "</tr>" for row in rows
    )
    above, below = html_messages("Warning", warnings), html_messages("Note", notes)
    return f"<b>{_text(title)}</b>{above}<table>{body}</table>{below}"
