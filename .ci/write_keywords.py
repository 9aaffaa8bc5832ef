"""Write recon/settings/keywords.py from the options. Run it after changing an option.

Editors and type checkers read only source text, so they need the keywords spelled out.
"""

import re
from dataclasses import fields
from pathlib import Path

from recon.settings import options

TARGET = Path(options.__file__).with_name("keywords.py")
_HEAD = '''"""The options as typed keywords. Do not edit: .ci/write_keywords.py writes it."""

import os
from collections.abc import Sequence
from typing import Any, Literal, TypedDict

Span = slice | range | str

# fmt: off

class _Config(TypedDict, total=False):
    config: str | os.PathLike[str] | None
    """Options in a TOML file. Keywords override them."""
'''
_CENTER, _IMAGE = (
    set(options.specs(options.CENTER_OPTIONS)),
    set(options.specs(options.IMAGE_OPTIONS)),
)
_SCAN = set(options.specs(options.SCAN_GROUPS))
# Each class extends an earlier one. Scan and fbp take the angles as an argument of their own.
_CLASSES = {
    "ArrayScanKeywords": ("_Config", _SCAN - {"angles"}),
    "ScanKeywords": ("ArrayScanKeywords", _SCAN),
    "_ComputeKeywords": ("ArrayScanKeywords", _CENTER - {"angles"}),
    "CenterKeywords": ("_ComputeKeywords", _CENTER),
    "ExportKeywords": ("CenterKeywords", set(options.specs(options.EXPORT_OPTIONS))),
    "FbpKeywords": ("_ComputeKeywords", _IMAGE - {"angles"}),
    "ImageKeywords": ("FbpKeywords", _IMAGE),
    "ReconstructKeywords": ("ImageKeywords", set(options.specs(options.ALL_GROUPS))),
}


def _accepted(parsed: object, spec: options.Spec) -> str:
    """What a keyword takes: its parsed type, more loosely, or the text of its flag, or None."""
    text = parsed.__name__ if isinstance(parsed, type) else str(parsed)
    if "Any" in text or spec.parse is options.parsing.type_name:
        return "Any"
    if spec.parse is options.parsing.folder:
        return "str | os.PathLike[str] | None"
    if spec.choices:
        return f"Literal{list(spec.choices)} | None".replace("'", '"')
    text = re.sub(r"tuple\[(\w+).*\]", r"Sequence[\1]", text.removesuffix(" | None"))
    more = ["bool"] if spec.parse is options.parsing.automatic_switch else ["str"]
    more = ["int", "str"] if spec.parse is options.parsing.windows else more
    more = ["Span"] if "[slice" in text else more
    kinds = [text.replace("slice", "Span"), *more * (text not in ("bool", "slice")), "None"]
    return " | ".join(dict.fromkeys(kinds))


def source() -> str:
    parts = [_HEAD]
    for name, (base, names) in _CLASSES.items():
        inherited = _CLASSES[base][1] if base in _CLASSES else set()
        parts.append(f"\n\nclass {name}({base}, total=False):\n")
        for each in fields(options.Options):
            if each.name in names - inherited:
                spec = each.metadata["spec"]
                parts.append(
                    f'    {each.name}: {_accepted(each.type, spec)}\n    """{spec.help}"""\n'
                )
    return "".join(parts)


if __name__ == "__main__":
    TARGET.write_text(source())
