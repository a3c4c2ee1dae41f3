"""`tune.fusion`."""

import pytest
import torch

import spotweld
from spotweld.autotune import merges


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.option("tune.fusion")
def test_a_merge_that_is_timed_slower_is_dropped(device, tmp_path, monkeypatch):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    measured, seconds = [], merges._seconds

    def outcome(options, times=None):
        def timed(*args):
            measured.append(seconds(*args))
            return times

        monkeypatch.setattr(merges, "_seconds", timed)
        report = spotweld.explain(fn, x, options={"cache.dir": tmp_path, **options})
        return [pair.reason for pair in report.unfused]

    def fn(x):
        return (x - x.amax(1, keepdim=True)).sum(1)

    x, apart = torch.randn(600, 500, device=device), ["they were timed, and are quicker apart"]
    assert outcome({}) == outcome({"cache.tuning": "read"}) == [] == measured
    with pytest.raises(RuntimeError, match="no record for"):
        outcome({"tune.fusion": True, "cache.tuning": "require"})
    assert outcome({"tune.fusion": True, "cache.tuning": "off"}, (1.0, 0.99)) == []
    assert outcome({"tune.fusion": True}, (1.0, 0.5)) == apart
    assert outcome({"cache.tuning": "read"}) == apart
    assert len(measured) == 2 and all(time > 0 for pair in measured for time in pair)
    assert spotweld.verify(fn, x, options={"cache.dir": tmp_path, "tune.fusion": True})
