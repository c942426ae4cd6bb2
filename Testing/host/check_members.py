"""Compares `MEMBERS` with C++ headers: `python -m Testing.host.check_members SLICER CTK QT5_INCLUDE PYTHONQT`.

PYTHONQT is the directory of PythonQt's generated wrappers for Qt 5, which make Qt's plain methods callable.
"""

import re
import sys
from pathlib import Path

from Testing.host.members import MEMBERS

ACCESS_SPECIFIER_PATTERN = r"^\s*((?:public|protected|private)(?: slots| Q_SLOTS)?|signals|Q_SIGNALS):"
INHERITED = {"ctkCollapsibleButton": "QAbstractButton"}


def find_class_declaration(name, headers):
    for stem in (name.lower(), name.lower().removesuffix("item"), "qspinbox"):
        text = re.sub(r"//.*", "", headers[stem].read_text(errors="replace")) if stem in headers else ""
        if match := re.search(rf"^class (?:\w+ )?{name}\b[^;{{]*{{(.*?)^}};", text, re.M | re.S):
            return match[1]
    sys.exit(f"{name} is in none of the headers")


def is_declared(member, text, wrapper):
    name = member.strip("!").partition("(")[0]
    is_property = bool(re.search(rf"Q_PROPERTY\([^)]*?\b{name}\s+READ", text))
    _, *parts = re.split(ACCESS_SPECIFIER_PATTERN, text, flags=re.M)

    def join_sections(*titles):
        return "".join(body for title, body in zip(parts[::2], parts[1::2], strict=True) if title in titles)

    if member.startswith("!"):
        declared = re.findall(rf"void {name}\(([^)]*)\)", join_sections("signals", "Q_SIGNALS"))
        return member[len(name) + 2 : -1] in map(get_required_parameter_types, declared)
    if member.endswith("()"):
        callable_members = (
            join_sections("public slots", "public Q_SLOTS") + wrapper + "".join(re.findall("Q_INVOKABLE.*", text))
        )
        return not is_property and bool(re.search(rf"\b{name}\(", callable_members))
    return is_property


def get_required_parameter_types(parameters):
    required = [part for part in parameters.split(",") if part.strip() and "=" not in part and "Private" not in part]
    return ",".join("".join(re.match(r"\s*(?:const )?(\w+)\s*(\*?)", part).groups()) for part in required)


if __name__ == "__main__":
    paths = [path for directory in sys.argv[1:] for path in Path(directory).rglob("*.h")]
    headers = {path.stem.lower(): path for path in paths}
    generated = "".join(path.read_text(errors="replace") for path in paths if path.name.startswith("com_trolltech"))
    wrappers = dict(re.findall(r"^class PythonQtWrapper_(\w+) (.*?)^};", generated, re.M | re.S))
    mismatches = [
        f"{name}.{member}"
        for name, members in MEMBERS.items()
        for member in members.split()
        if not any(
            is_declared(member, find_class_declaration(cls, headers), wrappers.get(cls, ""))
            for cls in (name, INHERITED.get(name, name))
        )
    ]
    print(f"{len(' '.join(MEMBERS.values()).split())} members; mismatches: {mismatches}")
    sys.exit(bool(mismatches))
