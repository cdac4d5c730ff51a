"""Show what `init` decided, in a terminal or a notebook."""

from dataclasses import dataclass
from pathlib import Path

from xcrossnet_rec.config import Config
from xcrossnet_rec.display import Table, as_html
from xcrossnet_rec.terminal import printable


@dataclass(frozen=True, repr=False)
class InitReport:
    """Holds what `init` decided."""

    path: Path | None
    config: Config
    findings: dict[str, str]
    """What the files and labels are, and how rows are joined, grouped and split."""
    columns: dict[str, tuple[str, str]]
    """Each column's kind, or `left out`, and why."""
    warnings: list[str]

    def __repr__(self) -> str:
        names = [printable(name) for name in self.columns]
        width = min(max(map(len, names)), 40)
        columns = [
            f"  {name:<{width}}  {kind:<9}  {reason}".rstrip()
            for name, (kind, reason) in zip(names, self.columns.values(), strict=True)
        ]
        findings = [f"{name}: {finding}" for name, finding in self.findings.items()]
        warnings = [f"Warning: {one}" for one in self.warnings]
        return "\n".join(map(printable, [*findings, "", *columns, "", *warnings]))

    def _repr_html_(self) -> str:
        headings = ("Column", "Kind", "Why")
        columns = [(name, *decision) for name, decision in self.columns.items()]
        findings = {f"{name}: {finding}": None for name, finding in self.findings.items()}
        warnings = {f"Warning: {warning}": None for warning in self.warnings}
        return as_html({**findings, "Columns": Table(headings, columns, headings), **warnings})
