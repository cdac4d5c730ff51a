"""A user's text reaches the terminal as text: never as an escape sequence or as Rich's markup."""

import logging
import sys

import pandas as pd
import pytest

from xcrossnet_rec import UserError, cli
from xcrossnet_rec.terminal import printable

ODD = "[bold]:smile:\x1b]0;title\x07\x9b2J\r\u202e"
SHOWN = r"[bold]:smile:\x1b]0;title\x07\x9b2J\r\u202e"


def test_every_command_spells_out_control_characters(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    numbers = pd.Series(range(300))
    columns = {f"y{ODD}": numbers % 2, f"c{ODD}": ODD + (numbers % 7).astype(str)}
    pd.DataFrame(columns | {"time": numbers % 5}).to_parquet(log := f"{ODD}.parquet".lstrip("["))
    labels, run = ["--label", f"y{ODD}", "--label", "time"], f"run{ODD}"
    for arguments in (
        ["init", log, *labels, "--out", f"{ODD}.yaml", "data.cache=cache"],
        ["prepare", f"{ODD}.yaml"],
        ["train", f"{ODD}.yaml", "--out", run, "model.name=lr"],
        ["evaluate", run, log, "--by", f"c{ODD}"],
        ["prepare", f"{ODD}.yaml", f"data.columns.absent{ODD}=category"],
        ["evaluate", f"absent{ODD}", log],
    ):
        monkeypatch.setattr(sys, "argv", ["xcrossnet", *arguments])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        shown = "".join(capsys.readouterr())
        assert bool(ending.value.code) == ("absent" in str(arguments)), shown
        assert SHOWN in shown and shown.replace("\n", "").isprintable(), arguments


def test_so_do_errors_and_logs_in_python(caplog):
    assert str(UserError(f"{ODD}\nThe fix.")) == f"{SHOWN}\nThe fix."
    logging.getLogger("xcrossnet_rec").warning("%s\n", ODD)
    assert caplog.messages == [SHOWN + r"\n"]
    assert printable(ordinary := "São\u00a0Paulo 東京 می\u200cرود") == ordinary
