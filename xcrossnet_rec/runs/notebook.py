"""How a run looks in Jupyter, with no widgets to install. Users' text is always escaped."""

import time
from html import escape
from typing import Any

from xcrossnet_rec.tasks.monitoring import flat, shown

_SECONDS_BETWEEN_DRAWS = 0.25


class NotebookBar:
    """One output of the cell, which is drawn over, and cleared at the end."""

    def __init__(self, total: int) -> None:
        from IPython.display import display

        self._total, self._drawn = total, 0.0
        self._output = display({"text/plain": ""}, raw=True, display_id=True)

    def draw(self, done: int, status: str) -> None:
        if time.monotonic() - self._drawn > _SECONDS_BETWEEN_DRAWS:
            self._drawn, text = time.monotonic(), f"{done:,}/{self._total:,}  {status}"
            bar = f'<progress value="{done}" max="{self._total}"></progress> {escape(text)}'
            self._output.update({"text/html": bar, "text/plain": text}, raw=True)

    def close(self) -> None:
        self._output.update({"text/plain": ""}, raw=True)


class Results(dict[str, Any]):
    """What `train` returns in a notebook: the same dict, shown as a table of metrics by split."""

    def _repr_html_(self) -> str:
        splits = {split: flat(self[split]) for split in ("valid", "test") if split in self}
        rows = [f"<th></th>{''.join(f'<th>{split}</th>' for split in splits)}"]
        for name in splits["valid"]:
            cells = (f"<td>{shown(values.get(name))}</td>" for values in splits.values())
            rows.append(f"<th>{escape(name)}</th>{''.join(cells)}")
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
