"""Show tables of plain text in the terminal, reports and notebooks alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import yaml

from xcrossnet_rec.terminal import printable

NOTHING = "-"


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: Sequence[str] = ()  # the others hold figures


Sections = Mapping[str, Table | None]
"""Tables by their titles. A title with no table is a remark."""


def figure(value: float | None, pattern: str = ".4f") -> str:
    return NOTHING if value is None else format(value, pattern)


def from_lines(lines: Sequence[Mapping[str, str]], *text_columns: str) -> Table:
    headings = list(dict.fromkeys(heading for line in lines for heading in line))
    cells = [[line.get(heading, NOTHING) for heading in headings] for line in lines]
    return Table(headings, cells, text_columns)


def print_sections(sections: Sections) -> None:
    from rich import table as rich
    from rich.console import Console

    # As wide as it needs: a terminal wraps long lines, where Rich would cut figures short.
    console = Console(markup=False, emoji=False, highlight=False, width=10_000)
    for title, table in sections.items():
        if table is None:
            console.print(printable(title))
        elif table.rows:
            columns = (
                rich.Column(
                    printable(name), justify="left" if name in table.text_columns else "right"
                )
                for name in table.headings
            )
            shown = rich.Table(*columns, box=None, pad_edge=False)
            for cells in table.rows:
                shown.add_row(*map(printable, cells))
            if title.strip():
                console.print(printable(title), style="bold")
            console.print(shown)
            console.print()


class Result(dict[str, Any]):
    """A dict that a notebook shows as tables."""

    def sections(self) -> Sections:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        parts = []
        for title, table in self.sections().items():
            if table is None:
                parts.append(f"<p>{escape(title)}</p>")
            elif table.rows:
                rows = [
                    _row("th", table.headings, table),
                    *(_row("td", r, table) for r in table.rows),
                ]
                parts.append(f"<p><b>{escape(title)}</b></p><table>{''.join(rows)}</table>")
        # The classes keep MathJax from reading a name between dollars as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _row(tag: str, cells: Sequence[str], table: Table) -> str:
    sides = ("left" if name in table.text_columns else "right" for name in table.headings)
    shown = (
        f'<{tag} style="text-align:{side}">{escape(cell)}</{tag}>'
        for cell, side in zip(cells, sides, strict=True)
    )
    return f"<tr>{''.join(shown)}</tr>"


for _dumper in (yaml.SafeDumper, yaml.Dumper):  # which would refuse, or tag, a subclass of dict
    _dumper.add_multi_representer(Result, yaml.SafeDumper.represent_dict)
