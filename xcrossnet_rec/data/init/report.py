"""What `init` decided, as a terminal and a notebook show it."""

from dataclasses import dataclass
from html import escape
from pathlib import Path

from xcrossnet_rec.config import Config


@dataclass(frozen=True, repr=False)
class InitReport:
    """What `init` decided."""

    path: Path | None
    config: Config
    findings: dict[str, str]
    """What the files and labels are, and how rows are joined, grouped and split."""
    columns: dict[str, tuple[str, str]]
    """Each column's kind, or `left out`, and why."""
    warnings: list[str]

    def __repr__(self) -> str:
        names = [name if name.isprintable() else repr(name) for name in self.columns]
        width = min(max(map(len, names)), 40)
        columns = [
            f"  {name:<{width}}  {kind:<9}  {reason}".rstrip()
            for name, (kind, reason) in zip(names, self.columns.values(), strict=True)
        ]
        findings = [f"{name}: {finding}" for name, finding in self.findings.items()]
        return "\n".join(
            [*findings, "", *columns, "", *(f"Warning: {one}" for one in self.warnings)]
        )

    def _repr_html_(self) -> str:
        def row(*cells: str, tag: str = "td") -> str:
            # Jupyter would typeset whatever stands between two dollar signs.
            texts = (escape(cell).replace("$", "<span>$</span>") for cell in cells)
            return (
                "<tr>"
                + "".join(f'<{tag} style="text-align:left">{x}</{tag}>' for x in texts)
                + "</tr>"
            )

        notes = [*self.findings.items(), *(("Warning", one) for one in self.warnings)]
        columns = [row(name, *decision) for name, decision in self.columns.items()]
        tables = [row(*note) for note in notes], [row("Column", "Kind", "Why", tag="th"), *columns]
        return "".join(f"<table>{''.join(rows)}</table>" for rows in tables)
