"""Show what `init` decided, in a terminal or a notebook."""

from dataclasses import dataclass
from pathlib import Path

from xcrossnet_rec.config import Config
from xcrossnet_rec.display import Result, Sections, Table
from xcrossnet_rec.terminal import printable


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
        return _Shown(report=self)._repr_html_()


class _Shown(Result):
    def sections(self) -> Sections:
        report, headings = self["report"], ("Column", "Kind", "Why")
        columns = [(name, *decision) for name, decision in report.columns.items()]
        return {
            **{f"{name}: {finding}": None for name, finding in report.findings.items()},
            "Columns": Table(headings, columns, headings),
            **{f"Warning: {warning}": None for warning in report.warnings},
        }
