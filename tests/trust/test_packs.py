import lzma
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shiftbench as sb
from shiftbench.packs import read_pack, write_pack
from shiftbench.store import holds_traces, pack_traces, store_trace, stored_traces

HERE = Path(__file__).parent
(ORIGINAL,) = stored_traces(HERE.parent / "report/format-1")


def test_results_stored_in_format_2_still_open():
    """The folder is never regenerated. It holds the run of format-1, and a failed one."""
    results = sb.load_results(HERE / "format-2")
    failed, tent = results.traces
    scores = results.scores.set_index("agent").loc["tent", ["accuracy", "h_score", "stability"]]
    assert scores.tolist() == pytest.approx([0.7454166667, 0.7735725862, 1.0])
    assert (failed.record.status, failed.record.error) == ("failed", "Out of memory.")
    assert tent.record == ORIGINAL.record
    assert tent.samples.keys() == ORIGINAL.samples.keys()
    assert tent.samples["confidence"] == pytest.approx(ORIGINAL.samples["confidence"], abs=0.002)
    name = "layers_on_source_statistics"
    assert tent.probes[name].tolist() == ORIGINAL.probes[name].tolist()


@given(st.integers(0, 1000), st.floats(0.05, 20), st.booleans())
def test_packing_keeps_the_scores_and_repacking_changes_nothing(
    tmp_path_factory, seed, skew, is_open
):
    rng, count = np.random.RandomState(seed), len(ORIGINAL.samples["target"])
    noise = {n: (rng.rand(count) ** skew).astype("f2") for n in ("confidence", "unknown_score")}
    stream = ORIGINAL.record.stream.model_copy(update={} if is_open else {"unknown_from": None})
    record = ORIGINAL.record.model_copy(update={"stream": stream})
    trace = replace(ORIGINAL, record=record, samples=ORIGINAL.samples | noise)
    first, second = (tmp_path_factory.mktemp("packs") / "a.xz" for _ in "12")
    write_pack(first, [trace])
    write_pack(second, packed := read_pack(first))
    assert first.read_bytes() == second.read_bytes()
    for name in trace.samples.keys() - noise.keys():
        assert np.array_equal(packed[0].samples[name], trace.samples[name])
    assert np.isnan(packed[0].samples["unknown_score"]).all() != is_open
    rounded = ["calibration_error", "auroc"] if is_open else ["calibration_error"]
    before, after = (sb.Results(runs).scores.loc[0, rounded].tolist() for runs in ([trace], packed))
    assert after == pytest.approx(before, abs=0.002)


def test_a_later_single_run_stands_in_for_its_packed_self(tmp_path):
    store_trace(tmp_path, ORIGINAL)
    pack_traces(tmp_path, [ORIGINAL])
    assert [path.name for path in tmp_path.glob("traces/*")] == ["open-set.0.xz"]
    assert holds_traces(tmp_path)
    later = ORIGINAL.record.model_copy(update={"created": ORIGINAL.record.created + timedelta(1)})
    store_trace(tmp_path, replace(ORIGINAL, record=later))
    assert [trace.record for trace in stored_traces(tmp_path, ("open-set", 0))] == [later]
    assert stored_traces(tmp_path, ("open-set", 1)) == []


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda packed, plain: packed[:-20], "damaged"),
        (lambda packed, plain: lzma.compress(plain[:-3000]), "damaged"),
        (lambda packed, plain: lzma.compress(plain.replace(b'"|u1"', b'"|O"', 1)), "damaged"),
        (lambda packed, plain: lzma.compress(plain.replace(b": 2,", b": 3,", 1)), "newer"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, spoil, message):
    packed = (HERE / "format-2/traces/open-set.0.xz").read_bytes()
    (tmp_path / "a.xz").write_bytes(spoil(packed, lzma.decompress(packed)))
    with pytest.raises(sb.InputError, match=rf"a\.xz .*{message}"):
        read_pack(tmp_path / "a.xz")
