"""The shipped reproductions follow from their runs, and show what the docs say."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import shiftbench as sb
from shiftbench.papers.items import entry_name
from shiftbench.papers.tiers import read_tier

BOARDS = Path(__file__).parents[2] / "leaderboards"


def means(paper, item):
    table = pd.read_csv(BOARDS / paper / "tables.csv", dtype={"item": str})
    return table[table["item"] == item].pivot(index="row", columns="column", values="mean")


@pytest.mark.parametrize("paper", ["lstm-affine", "esbn"])
def test_the_page_and_table_follow_from_the_stored_runs(paper, tmp_path):
    shutil.copy(BOARDS / paper / "runs.jsonl", tmp_path)
    result = sb.reproduce(paper, stored=True, precision="bfloat16", out=tmp_path)
    assert "not run" not in result.markdown.lower()
    for name in ("README.md", "tables.csv"):
        assert (tmp_path / name).read_text("utf-8") == (BOARDS / paper / name).read_text("utf-8")


def test_the_baselines_are_strong():
    assert means("lstm-affine", "1").loc["BN", "omniglot"] >= 98.5
    assert means("lstm-affine", "2").loc["BN", ["M→U", "U→M"]].min() >= 96
    assert (means("lstm-affine", "leakage")["omniglot, noise"] - 20).abs().max() < 1
    office = means("lstm-affine", "3").mean(axis=1)
    assert office["BN"] > office["Source only"]
    for item in ("2-office31", "5-office31-open", "5-office31-partial"):
        scores = means("esbn", item)["mean"]
        assert scores["LEAD"] > scores["LEAD's source model"]


def test_the_chosen_settings_are_those_that_tuning_gave():
    tier = read_tier("cpu", "float32")

    def chosen(part):
        return {method: entry_name(entry) for method, entry in part.tuning.chosen.items()}

    def best(paper, dataset):
        return means(paper, f"tuning-{dataset}").idxmax(axis=1).to_dict()

    assert chosen(tier.few_shot["omniglot"]) == best("lstm-affine", "omniglot")
    assert chosen(tier.lead["office31"]) == best("esbn", "office31")
    second = means("lstm-affine", "tuning-office31").loc["metaafn"].nlargest(2).index[1]
    assert chosen(tier.shot["office31"]) == best("lstm-affine", "office31") | {"metaafn": second}
    shared = means("lstm-affine", "tuning-digits").mean().idxmax()
    assert set(chosen(tier.shot["digits"]).values()) == {shared}
