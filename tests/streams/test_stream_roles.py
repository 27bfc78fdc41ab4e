"""The roles that a stream's first events give its columns."""

import numpy as np
import pandas as pd

import cleave


def test_only_the_events_own_keys_are_ignored_in_a_stream(tmp_path, capfd):
    ids = np.random.default_rng(0).permutation(100_000)[:1000]
    columns = {
        "user": [f"u{n}" for n in ids],
        "item": ids,
        "coupon": None,
        "requestId": [f"r{n}" for n in ids],
        "serial": [f"e{n:05}" for n in range(1000)],
        "city": ids % 3 * 0.5,
        "click": ids % 2,
    }
    pd.DataFrame(columns).to_csv(tmp_path / "a.csv", index=False)
    schema = cleave.Schema.infer(tmp_path, follow=True)
    assert list(schema.categorical)[:3] == ["user", "item", "coupon"]
    assert "ignored, no value repeats (2): requestId, serial" in str(schema)
    warnings = capfd.readouterr().err.splitlines()
    for name, warning in zip(["requestId", "serial"], warnings, strict=True):
        assert name in warning
        assert "--categorical" in warning

    of_files = str(cleave.Schema.infer(tmp_path))
    assert "ignored, no value repeats (4): user, item, requestId, serial" in of_files
    assert "ignored, empty (1): coupon" in of_files
    assert not capfd.readouterr().err
