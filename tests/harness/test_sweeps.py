import pytest

import shiftbench as sb
from shiftbench.suites.suite import find_suite, read_suite
from shiftbench.suites.sweeps import sweep_streams, swept

CIFAR = read_suite(find_suite("cifar10"))


class BatchSize(sb.Frozen):
    def act(self, obs):
        self.size = len(obs["images"])
        return super().act(obs)

    def probes(self):
        return {"size": self.size}


def test_a_sweep_runs_and_records_each_value(small_suite, tmp_path):
    options = {"streams": "drift", "out": tmp_path, "workers": 0}
    traces = sb.run(small_suite, BatchSize, sweep="batch_size=30,210", **options).traces
    found = {t.cell[0]: (t.record.stream.sweep, t.probes["size"][0, 1]) for t in traces}
    assert {name: (*dict(sweep).values(), size) for name, (sweep, size) in found.items()} == {
        "drift@batch_size=30": ("drift", "batch_size", 30, 30),
        "drift@batch_size=210": ("drift", "batch_size", 210, 210),
    }


@pytest.mark.parametrize(
    ("base", "factor", "table", "setting"),
    [
        ("continual", "severity", "schedule", "severity"),
        ("imbalanced", "concentration", "labels", "concentration"),
        ("dirichlet", "concentration", "labels", "delta"),
        ("everything", "unknown_share", "label_set", "unknown_share"),
    ],
)
def test_a_sweep_changes_one_setting(base, factor, table, setting):
    suite, name = swept(CIFAR, base, factor, 0.25)
    expected = CIFAR.stream(base).model_dump(exclude={"description"})
    expected[table][setting] = 0.25
    assert suite.stream(name).model_dump(exclude={"description"}) == expected


def test_a_threshold_is_fitted_at_the_swept_batch_size():
    suite, name = swept(CIFAR, "open-set", "batch_size", 4)
    assert suite.stream(suite.stream(name).threshold_stream).batch_size == 4


@pytest.mark.parametrize(
    ("base", "sweep", "message"),
    [
        ("clean", "severity=1", "severity on stream 'clean': it has no corruption"),
        ("mixed", "concentration=1", "is 'dirichlet'"),
        ("mixed", "unknown_share=0.5", "need classes in `unknown`"),
        ("mixed", "batch_size=1.5", "batch_size on stream 'mixed'"),
        ("mixed", "severity=6", "less than or equal to 5"),
        ("mixed", "severity=nan", "finite"),
        ("mixed", "batchsize=1", "Did you mean 'batch_size'"),
        ("mixed", "batch_size", "Write a sweep as"),
        ("mixed", {"batch_size": "16"}, "Write a sweep as"),
    ],
)
def test_a_conflict_is_refused_by_name(base, sweep, message):
    with pytest.raises(sb.InputError, match=message):
        sweep_streams(CIFAR, [base], sweep)
