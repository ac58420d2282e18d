"""A score always belongs to the code that the user thinks it does."""

import shutil

import pytest
import torch

import shiftbench as sb
from shiftbench.agents.spec import parse_agents

CONSTANT = """
    import {eager}

    @sb.register("{name}")
    class Constant(sb.Agent):
        def act(self, obs):
            import {lazy}
            return torch.eye(10)[[{eager}.DIGIT + {lazy}.DIGIT] * len(obs["images"])]
"""
OWN_MODEL = """
    dataset = "starter-digits"
    models.mine = { architecture = "net.py:make", domain = "mnist", weights = "w.pt" }
    streams.a = { samples = 70, schedule = { kind = "sequence", domains = ["uci"] } }
    streams.b = { samples = 70, schedule = { kind = "sequence", domains = ["fonts"] } }
"""
NETWORK = "def make(num_classes): return nn.Sequential(nn.Flatten(), nn.Linear(3072, num_classes))"


def answers(results):
    return {trace.label: set(trace.samples["prediction"].tolist()) for trace in results.traces}


@pytest.mark.parametrize("workers", [0, 2])
def test_two_copies_of_a_method_each_use_their_own_neighbours(
    agent_file, small_suite, tmp_path, workers
):
    files = []
    for digit, name in enumerate(["v1", "v2"], start=1):
        (tmp_path / name).mkdir()
        for helper in ("first_helper", "late_helper"):
            (tmp_path / name / f"{helper}.py").write_text(f"DIGIT = {digit}")
        code = CONSTANT.format(name=name, eager="first_helper", lazy="late_helper")
        files.append(agent_file(code, f"{name}/method.py"))
    options = {"streams": "drift", "seeds": 2, "out": tmp_path / "out", "workers": workers}
    assert answers(sb.run(small_suite, files, **options)) == {"v1": {2}, "v2": {4}}
    (tmp_path / "v1/late_helper.py").write_text("DIGIT = 3")
    (tmp_path / "v2/late_helper.py").write_text("DIGIT = 2  # only a comment")
    sb.run(small_suite, files, **options | {"seeds": 1})
    statuses = sb.load_results(tmp_path / "out").scores["status"].tolist()
    assert statuses == ["ok", "superseded", "ok", "ok"]


def test_a_file_may_be_edited_while_its_run_goes_on(agent_file, small_suite, tmp_path):
    (tmp_path / "zero.py").write_text("DIGIT = 0")
    edited = agent_file(CONSTANT.format(name="edited", eager="zero", lazy="zero"))
    editor = agent_file(
        f"""
        @sb.register("editor")
        class Editor(sb.Agent):
            def act(self, obs):
                open({str(edited)!r}, "w").close()
                return self.logits(obs).softmax(1)
        """,
        "editor.py",
    )
    results = sb.run(
        small_suite, [editor, edited], streams="drift", out=tmp_path / "out", workers=1
    )
    assert answers(results)["edited"] == {0}


@pytest.mark.parametrize("change", ["code", "weights"])
def test_a_changed_source_model_shares_no_table_even_on_another_stream(
    agent_file, tmp_path, change
):
    def save_weights():
        state = {"1.weight": torch.randn(10, 3072), "1.bias": torch.zeros(10)}
        torch.save({"model_state_dict": state, "epoch": 3}, tmp_path / "w.pt")

    (suite := tmp_path / "suite.toml").write_text(OWN_MODEL)
    agent_file(NETWORK, "net.py")
    save_weights()
    sb.run(suite, "bn", streams="a", out=tmp_path / "out", workers=0)
    if change == "code":
        agent_file(NETWORK.replace("))", "), nn.Tanh())"), "net.py")
    else:
        save_weights()
    with pytest.raises(sb.InputError, match="the source model 'mine' differs"):
        sb.run(suite, "bn", streams="b", out=tmp_path / "out", workers=0)


def test_a_stored_checkpoint_is_used_until_its_recipe_is_edited(
    agent_file, small_suite, tmp_path, capfd
):
    recipe = """
        @sb.register("biased")
        class Biased(sb.Frozen):
            adapts = False

            class Recipe(sb.Recipe):
                def train(self, model, source):
                    model.linear.bias.data[{}] = 1000
    """
    sb.train(small_suite, [agent_file(recipe.format(3))], device="cpu")
    for digit, trains in ((3, False), (5, True)):
        capfd.readouterr()
        shutil.rmtree(out := tmp_path / "out", ignore_errors=True)
        file = agent_file(recipe.format(digit))
        assert answers(sb.run(small_suite, file, streams="drift", out=out, workers=0)) == {
            "biased": {digit}
        }
        assert ("Training" in capfd.readouterr().err) == trains


def test_a_norm_agents_own_setup_cannot_skip_its_layers(network):
    class Mine(sb.NormAgent):
        def setup(self):
            self.count = len(self.layers)

        def make_layer(self, bn):
            return torch.nn.Identity()

    assert sb.make_agent(Mine, network).count == 9


def test_lists_and_none_can_be_typed_and_read_back_from_the_label():
    @sb.register("listy")
    class Listy(sb.Frozen):
        class Settings(sb.Settings):
            layers: tuple[int, ...] = ()
            names: tuple[str, ...] = ()
            limit: float | None = 1

    (spec,) = parse_agents("listy:layers=[1,2],limit=None,names=[a, b]")
    assert spec.values == {"layers": [1, 2], "names": ["a", "b"], "limit": None}
    assert parse_agents(spec.label)[0].values == spec.values
