"""Write the table of lowering rules in docs/lowering.md from the rules' own docstrings. --check only compares."""

from __future__ import annotations

import re
import sys
from pathlib import Path

from surgery.passes.lowering.rules import RULES

PAGE = Path(__file__).parents[1] / "docs" / "lowering.md"
WHEN = {"refused": "needed", "cheaper": "no dearer", "always": "it helps"}
MOST_OPS = 16


def table() -> str:
    rows = ["| Rule | Ops | When | Form |", "|---|---|---|---|"]
    for rule in RULES:
        ops = ", ".join(rule.op_types) if len(rule.op_types) <= MOST_OPS else f"{len(rule.op_types)} types"
        rows.append(f"| {rule.name} | {ops} | {WHEN[rule.when]} | {rule.summary.replace('*', chr(92) + '*')} |")
    return "\n".join(rows) + "\n"


def main() -> None:
    old = PAGE.read_text(encoding="utf-8")
    new, found = re.subn(r"^\| Rule \|.*\n(?:\|.*\n)*", lambda _: table(), old, flags=re.MULTILINE)
    if found != 1:
        sys.exit(f"{PAGE} must have one table that begins with '| Rule |'.")
    if "--check" not in sys.argv[1:]:
        PAGE.write_text(new, encoding="utf-8")
    elif new != old:
        sys.exit(f"{PAGE} is out of date. Run: python tools/rule_table.py")


if __name__ == "__main__":
    main()
