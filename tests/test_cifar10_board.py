"""The shipped cifar10 results show the known failures, and what the manual says of `kin`."""

import pandas as pd
import pytest

from shiftbench.files import shipped_boards


@pytest.fixture(scope="module")
def means():
    runs = pd.read_csv(shipped_boards()["cifar10"] / "scores.csv")
    return runs.groupby(["stream", "agent"]).mean(numeric_only=True)


@pytest.mark.parametrize("stream", ["dirichlet", "small-batch"])
def test_batch_statistics_break(means, stream):
    assert means.loc[(stream, "ptbn"), "accuracy"] < means.loc[(stream, "bn"), "accuracy"] - 0.1


def test_tent_always_collapses_and_rdumb_never(means):
    recurring = means.loc["recurring"]
    assert recurring.loc["tent", "collapsed"] == 1
    assert recurring.loc["rdumb", "collapsed"] == 0


def test_kin_leads_every_shifted_stream(means):
    scores = means["score"].unstack().drop(index="clean", columns="kin-free")
    assert scores.idxmax(axis=1).tolist() == ["kin"] * 10


def test_no_adapting_agent_equals_the_source_model(means):
    accuracy = means["accuracy"].unstack()
    assert [agent for agent in accuracy if accuracy[agent].equals(accuracy["bn"])] == ["bn"]
