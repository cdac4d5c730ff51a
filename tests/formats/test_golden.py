import json

import pytest

from tests.formats.golden import CASES, RECORD, arithmetic, losses


@pytest.mark.parametrize("case", CASES)
def test_the_losses_are_the_recorded_ones(case, tmp_path):
    record = json.loads(RECORD.read_text())
    found, golden = losses(case, tmp_path), record["losses"][case]
    if record["arithmetic"] == arithmetic():
        assert found["train"] == golden["train"]
        assert found["valid"] == pytest.approx(golden["valid"], rel=1e-12)  # a float64 sum's order
    else:
        assert found["train"] == pytest.approx(golden["train"], abs=1e-3)
        assert found["valid"] == pytest.approx(golden["valid"], abs=1e-3)
