"""Each method's defining properties, on cases that can be worked by hand."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from shiftbench.baselines import comet, deyo, lame, note, roid, rotta, sar, unmix_tns
from shiftbench.baselines.strong_augmentation import augment
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

import shiftbench as sb
from shiftbench.compute import seeded

SEEDS = st.integers(0, 2**31)


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


def batch(seed=0, size=16):
    """Noise, with a brightness of its own in each image and channel."""
    random = np.random.default_rng(seed)
    images = random.integers(256, size=(size, 3, 8, 8)) * random.random((size, 3, 1, 1))
    return {"images": images.astype(np.uint8)}


def small(sharpness=8.0, pooled=2):
    """Ten classes. It is confident, or with sharpness 0 wholly unsure."""
    with seeded(0):
        model = nn.Sequential(
            nn.Conv2d(3, 6, 1),
            nn.BatchNorm2d(6),
            nn.AdaptiveAvgPool2d(pooled),
            nn.Flatten(),
            nn.Linear(6 * pooled**2, 10, bias=False),
        )
    model[-1].weight.data *= sharpness
    return model.eval()


def weights(model):
    return parameters_to_vector(model.parameters()).detach()


def answers(agent, seeds, size=16):
    return torch.stack([agent.act(batch(seed, size)) for seed in seeds])


def count_forwards(model):
    """The hook is a closure, so the agent's copies of the model share it."""
    sizes = []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return sizes


class TestETA:
    @pytest.mark.parametrize("name", ["eta", "eata"])
    def test_uniform_logits_change_nothing(self, name):
        agent = sb.make_agent(name, small(0), source=[(image, 0) for image in batch()["images"]])
        agent.act(batch())
        assert torch.equal(weights(agent.model), weights(small(0)))
        assert not agent.mean_prediction.any()
        assert not agent.optimizer.state

    @pytest.mark.parametrize(("margin", "passes"), [(0.4, True), (0.05, False)])
    def test_a_one_hot_prediction_has_cosine_0_316_with_a_uniform_mean(self, margin, passes):
        agent = sb.make_agent("eta", small(1e4), redundancy_margin=margin)
        agent.mean_prediction = torch.full((10,), 0.1)
        agent.act(batch())
        assert bool(agent.optimizer.state) == passes

    @pytest.mark.parametrize("classes", [2, 6, 100])
    def test_the_default_margin_admits_a_sure_answer_for_any_number_of_classes(self, classes):
        model = small()
        model[-1] = nn.Linear(model[-1].in_features, classes)
        model[-1].bias.data[0] = 50
        agent = sb.make_agent("eta", model)
        agent.mean_prediction = torch.full((classes,), 1 / classes)
        agent.act(batch())
        assert agent.optimizer.state

    def test_eatas_first_step_is_etas_and_its_second_is_not(self):
        source = [(image, 0) for image in batch(9)["images"]]
        eata = sb.make_agent("eata:fisher_weight=1e6,redundancy_margin=2", small(), source=source)
        ours = answers(eata, range(3))
        theirs = answers(sb.make_agent("eta:redundancy_margin=2", small()), range(3))
        assert torch.equal(ours[:2], theirs[:2])
        assert not torch.allclose(ours[2], theirs[2], atol=1e-4)

    def test_fisher_averages_the_squared_gradients_of_batches(self):
        images, model, squares = batch()["images"], small().train(), []
        for part in (images[:10], images[10:]):
            logits = model(sb.as_input(part, "cpu"))
            loss = F.cross_entropy(logits, logits.argmax(1))
            squares.append(torch.cat(torch.autograd.grad(loss, [*model[1].parameters()])) ** 2)

        def fisher(labels):
            source = sb.ImageSet(images, np.array(labels))
            return sb.make_agent("eata:fisher_batch_size=10", small(), source=source).fisher

        assert torch.allclose(fisher([0, 1] * 8), sum(squares) / 2, rtol=1e-3)
        # Batches of one class would spoil the batch statistics, so these are shuffled.
        assert not torch.allclose(fisher([0] * 8 + [1] * 8), sum(squares) / 2)


class TestRDumb:
    def test_it_is_eta_and_then_a_new_eta(self):
        ours = answers(sb.make_agent("rdumb", small(), period=3), range(6))
        for start in (0, 3):
            expected = answers(sb.make_agent("eta", small()), range(start, start + 3))
            assert torch.equal(ours[start : start + 3], expected)
        assert not torch.equal(ours[3], answers(sb.make_agent("eta", small()), range(4))[3])

    def test_filtered_batches_count(self):
        agent = sb.make_agent("rdumb", small(), period=2)
        agent.act(batch())
        assert not torch.equal(weights(agent.model), weights(small()))
        agent.act({"images": np.zeros((4, 3, 8, 8), np.uint8)})  # uniform logits
        assert torch.equal(weights(agent.model), weights(small()))


class TestSAR:
    def test_a_step_by_hand(self):
        theta = torch.ones(2, requires_grad=True)
        optimizer = sar.SAR.Settings(lr=0.1).optimizer_of([theta])
        with sar.uphill([theta], theta.square().mean(), 0.05):
            assert (theta - 1).norm().item() == pytest.approx(0.05, abs=1e-6)
            theta.square().mean().backward()
        for expected in (0.8965, 0.8033):
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            assert theta.tolist() == pytest.approx([expected] * 2, abs=1e-4)

    def test_momentum_moves_the_weights_when_no_image_is_reliable(self):
        model = small()
        forwards = count_forwards(model)
        agent = sb.make_agent("sar", model, lr=0.01, recover_below=0)
        agent.act(batch())
        first = weights(agent.model) - weights(model)
        agent.act({"images": np.zeros((4, 3, 8, 8), np.uint8)})
        assert first.abs().max() > 1e-4
        assert torch.allclose(weights(agent.model) - weights(model), 1.9 * first, atol=1e-6)
        assert forwards == [16, 16, 4]

    @pytest.mark.parametrize("keep_average", [False, True])
    def test_recovery_restores_the_weights_and_keeps_the_momentum(self, keep_average):
        agent = sb.make_agent("sar", small(), recover_below=9, keep_average=keep_average)
        agent.act(batch())
        assert torch.equal(weights(agent.model), weights(small()))
        assert (not agent.average.isnan()) == keep_average
        assert all(state["momentum_buffer"].any() for state in agent.optimizer.state.values())
        assert agent.probes()["recoveries"] == 1

    @pytest.mark.parametrize("name", ["sar", "deyo"])
    def test_the_top_layers_stay_frozen(self, name):
        model = nn.Module()
        model.norm, model.norm1, model.layer4 = nn.LayerNorm(2), nn.LayerNorm(2), nn.BatchNorm2d(2)
        model.blocks = nn.ModuleList(nn.GroupNorm(1, 2) for _ in range(12))
        parameters = sb.make_agent(name, model).model.named_parameters()
        trained = {key.rpartition(".")[0] for key, value in parameters if value.requires_grad}
        assert trained == {"norm1", *(f"blocks.{index}" for index in range(9))}
        del model.norm1, model.blocks
        with pytest.raises(sb.NotApplicable, match="skip_top"):
            sb.make_agent(name, model)


class TestDeYO:
    @given(SEEDS, st.integers(1, 3), st.integers(1, 3))
    def test_output_cell_j_is_input_cell_pi_j(self, seed, tall, wide):
        def cells(images):
            return F.unfold(images, (tall, wide), stride=(tall, wide))

        images = torch.rand(2, 3, 4 * tall, 4 * wide, generator=generator())
        order = torch.rand(2, 16, generator=generator(seed)).argsort(1)
        shuffled = cells(deyo.shuffle_patches(images, generator(seed)))
        assert torch.equal(shuffled, cells(images).take_along_dim(order[:, None], 2))

    def test_the_other_distortions(self):
        images = torch.arange(32.0).view(1, 2, 4, 4)
        shuffled = deyo.shuffle_pixels(images, generator())
        assert (
            shuffled[0, 0].flatten().tolist() == torch.randperm(16, generator=generator()).tolist()
        )
        assert torch.equal(shuffled[0, 1], shuffled[0, 0] + 16)
        hidden = deyo.hide_centre(images, generator())
        assert hidden[0, 0, :2].tolist() == [[0, 1, 2, 3], [4, 7.5, 7.5, 7]]

    def test_a_model_of_mean_colour_never_updates(self):
        model = nn.Sequential(nn.GroupNorm(1, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        model[0].weight.data *= 20
        forwards = count_forwards(model)
        agent = sb.make_agent("deyo", model, least_drop=1e-4)
        agent.act(batch())
        assert len(forwards) == 2
        assert not agent.optimizer.state

    def test_nothing_is_drawn_if_no_image_is_confident(self):
        agent = sb.make_agent("deyo", small(0))
        agent.act(batch())
        assert torch.equal(agent.generator.get_state(), generator().get_state())

    def test_the_two_weights_are_added(self):
        weight = deyo.image_weights(torch.tensor(0.921), torch.tensor(0.5), 0.921)
        assert weight.item() == pytest.approx(2.6487, abs=1e-4)


class TestCoTTA:
    def test_with_no_gate_the_first_answer_is_ptbns(self):
        expected = sb.make_agent("ptbn", small()).act(batch())
        assert torch.equal(sb.make_agent("cotta", small(), gate=0).act(batch()), expected)

    def test_the_teacher_learns_before_the_student_is_restored(self):
        agent = sb.make_agent("cotta", small(), restore_rate=1, gate=2, views=2, lr=0.1)
        agent.act(batch())
        assert torch.equal(weights(agent.student), weights(small()))
        # Adam's first step is the learning rate, and the teacher takes a thousandth of it.
        moved = (weights(agent.model) - weights(small())).abs().max()
        assert moved.item() == pytest.approx(1e-4, rel=0.01)

    @pytest.mark.parametrize(("gate", "expected"), [(0, 3), (1.1, 34)])
    def test_forward_passes(self, gate, expected):
        model = small()
        forwards = count_forwards(model)
        sb.make_agent("cotta", model, gate=gate).act(batch())
        assert len(forwards) == expected

    @given(SEEDS, st.sampled_from([1, 3]), st.integers(2, 9), st.integers(2, 9), st.booleans())
    def test_views_keep_their_shape_and_range(self, seed, channels, height, width, sharp):
        images = torch.rand(2, channels, height, width, generator=generator())
        views = augment(images, generator(seed), sharp=sharp)
        assert views.shape == images.shape
        assert 0 <= views.min() <= views.max() <= 1


class TestRoTTA:
    def test_the_first_answer_is_the_source_models_and_the_second_is_not(self):
        ours, source = (answers(sb.make_agent(n, small()), [0, 1], 100) for n in ("rotta", "bn"))
        assert torch.allclose(ours[0], source[0], atol=1e-6)
        assert not torch.allclose(ours[1], source[1], atol=1e-3)

    def test_updates_fall_in_the_middle_of_batches(self):
        agent, totals = sb.make_agent("rotta", small()), [0]
        for seed in range(8):
            agent.act(batch(seed, 200))
            totals.append(int(agent.optimizer.state[agent.affines[0]]["step"]))
        assert np.diff(totals).tolist() == [3, 3, 3, 3, 3, 3, 3, 4]

    @given(SEEDS, st.integers(1, 10))
    def test_no_class_holds_more_than_7_nor_the_memory_64(self, seed, present):
        memory, random = rotta.Memory(64), np.random.default_rng(seed)
        for label in random.permutation(np.arange(20 * present) % present):
            memory.offer(torch.zeros(1), label, random.random(), classes=10)
        assert max(map(len, memory.by_class.values())) == 7
        assert len(memory.items()) == min(64, 7 * present)

    def test_only_a_worse_image_gives_way(self):
        memory = rotta.Memory(2)
        # At the third offer the first two have badness 0.731 + 0 and 0.622 + 0.3, and it has 1.0.
        for index, uncertainty in enumerate([0, 0.3, 0.5, 0.5]):
            memory.offer(torch.tensor(index), 0, uncertainty, classes=1)
        # At the fourth they have 0.818 and 1.031.
        assert [item.image for item in memory.items()] == [0, 3]


class TestROID:
    def test_priors_by_hand(self):
        assert roid.smoothed_prior(torch.eye(4)).tolist() == [0.25] * 4
        # π = (1, 0), γ = 1/2.
        assert roid.smoothed_prior(torch.eye(2)[[0, 0, 0]]).tolist() == [0.75, 0.25]

    @given(SEEDS)
    def test_weights_lie_between_1_and_e_cubed(self, seed):
        logits = 3 * torch.randn(16, 10, generator=generator(seed))
        chosen, image_weights = roid.weigh(logits, torch.full((10,), 0.1), 1 / 3)
        assert 0 < chosen.sum() < 16
        assert 1 <= image_weights.min() <= image_weights.max() <= math.exp(3) + 1e-4

    def test_weights_return_to_the_source_by_a_hundredth_per_batch(self):
        agent = sb.make_agent("roid", small(), lr=0)
        agent.model[1].bias.data += 1
        answers(agent, range(2))
        assert agent.model[1].bias.tolist() == pytest.approx([0.99**2] * 6)

    def test_a_single_image_makes_no_update(self):
        agent = sb.make_agent("roid", small())
        assert answers(agent, range(2), size=1).isfinite().all()
        assert not agent.optimizer.state

    def test_a_short_batch_takes_a_smaller_step(self):
        def moved(first_size):
            agent = sb.make_agent("roid:optimizer=sgd,lr=0.1", small())
            agent.act(
                {"images": np.repeat(np.asarray(batch()["images"][:1]), first_size, 0)}
            )  # all alike
            agent.act(batch())
            return weights(agent.model) - weights(small())

        assert moved(16).abs().max() > 1e-2
        assert torch.allclose(moved(16), 2 * moved(32), atol=1e-4)

    def test_each_part_can_be_switched_off(self):
        def first(name):
            return sb.make_agent(name, small()).act(batch())

        assert torch.equal(first("roid:prior_correction=false,weighting=false"), first("ptbn"))
        assert torch.allclose(
            first("roid:rescale=true"), (10 * first("roid").log()).softmax(1), atol=1e-5
        )


class TestLAME:
    def test_without_affinity_it_changes_nothing(self):
        p = torch.tensor([[0.7, 0.3], [0.2, 0.8]])
        assert torch.allclose(lame.agree_with_neighbours(p, torch.zeros(2, 2)), p)

    def test_affinities_by_hand(self):
        points = torch.tensor([[0.0], [1.0], [3.0]])
        assert lame.affinities(points, "knn", 1).tolist() == [[0, 1, 0], [1, 0, 0], [0, 1, 0]]
        # The second smallest distances, counting the zeros, are 1, 1 and 2: σ = 4/3.
        expected = [1, math.exp(-9 / 32), math.exp(-81 / 32)]
        assert lame.affinities(points, "rbf", 2)[0].tolist() == pytest.approx(expected)

    @pytest.mark.parametrize("affinity", ["rbf", "knn", "linear"])
    def test_permuting_the_batch_permutes_the_answers(self, affinity):
        agent, images = sb.make_agent("lame", small(), affinity=affinity), batch()["images"]
        backwards = agent.act({"images": images[::-1]}).flip(0)
        assert torch.allclose(backwards, agent.act({"images": images}), atol=1e-4)

    def test_an_unsure_image_follows_its_cluster(self):
        p = torch.tensor([[0.45, 0.55]] + [[0.99, 0.01]] * 4)
        assert lame.agree_with_neighbours(p, torch.ones(5, 5))[0].argmax() == 0

    def test_a_single_image_gets_the_source_models_answer(self):
        ours, source = (sb.make_agent(n, small()).act(batch(size=1)) for n in ("lame", "bn"))
        assert torch.allclose(ours, source, atol=1e-6)


class TestNOTE:
    def test_kappa_leads_from_instance_norm_to_the_source(self, network):
        bn, x = network.bn1, torch.randn(4, 16, 3, 3, generator=generator())
        variance, mean = torch.var_mean(x, (2, 3), keepdim=True)
        standard = (x - mean) / (variance + bn.eps).sqrt()
        by_instance = standard * bn.weight[:, None, None] + bn.bias[:, None, None]
        assert torch.allclose(note.InstanceAwareNorm(bn, 0, 0.01)(x), by_instance, atol=1e-5)
        assert torch.allclose(note.InstanceAwareNorm(bn, 1e9, 0.01)(x), bn(x), atol=1e-5)

    def test_a_layer_by_hand(self):
        layer = note.InstanceAwareNorm(nn.BatchNorm1d(1), kappa=1, momentum=0.01)
        # Mean 2 and variance 9, on 3 positions: μ = 2 − √(1/3) and v = 9 − 1.
        x = torch.tensor([[[-1.0, 2.0, 5.0]]])
        assert torch.allclose(layer(x), (x - 2 + 3**-0.5) / 8**0.5, atol=1e-5)
        layer.train()(x)
        assert [moment.item() for moment in layer.state] == pytest.approx([0.02, 1.08])

    def test_answers_do_not_depend_on_the_batching(self):
        def run(parts):
            agent, images = sb.make_agent("note", small(), lr=0.01), batch(size=150)["images"]
            return torch.cat([agent.act({"images": part}) for part in np.split(images, parts)])

        whole, unadapted = run(1), sb.make_agent("note", small()).predict(batch(size=150))
        assert torch.allclose(run([1, 64, 70]), whole, atol=1e-5)
        assert torch.allclose(whole[:64], unadapted[:64], atol=1e-5)
        assert not torch.allclose(whole[64:], unadapted[64:], atol=1e-3)

    def test_the_memory_is_balanced_and_samples_the_whole_past(self):
        memory = note.BalancedReservoir(64, seed=0)
        for index in range(2000):
            memory.offer(torch.tensor(index), index // 1000)
        assert [len(images) for images in memory.by_class.values()] == [32, 32]
        # The mean of 32 uniform draws has a standard deviation of 51.
        assert np.mean(memory.by_class[1]) == pytest.approx(1500, abs=200)


class TestUnMix:
    def test_one_component_is_instance_norm(self, network):
        bn, x = network.bn1, torch.randn(4, 16, 3, 3, generator=generator())
        expected = F.instance_norm(x, weight=bn.weight, bias=bn.bias)
        assert torch.allclose(unmix_tns.UnMixNorm(bn, 1, 64, generator())(x), expected, atol=1e-5)

    @pytest.mark.parametrize("centred", [False, True])
    def test_only_centred_components_start_at_the_source_mean(self, network, centred):
        layer = sb.make_agent("unmix-tns", network, centred=centred).layers[0]
        assert torch.allclose(layer.means.mean(0), network.bn1.running_mean, atol=1e-6) == centred

    def test_a_layer_by_hand(self):
        layer = unmix_tns.UnMixNorm(nn.BatchNorm2d(1), 2, 1, generator())
        noise = torch.randn(2, 1, generator=generator())
        assert torch.equal(layer.means, noise)
        layer.means = torch.tensor([[1.0], [-1.0]])
        # Mean 3 and variance 1 go to the first component: M = 1 and V = (1 + 0.5)/2 + 4.
        x = torch.tensor([[[[2.0, 4.0]]]])
        assert torch.allclose(layer(x), (x - 1) / 4.75**0.5, atol=1e-5)
        assert layer.means.flatten().tolist() == pytest.approx([1.2, -1])
        assert layer.variances.flatten().tolist() == pytest.approx([0.55, 0.5])

    def test_an_answer_does_not_depend_on_its_batch_mates(self):
        images = batch()["images"]
        few, many = (
            sb.make_agent("unmix-tns", small()).act({"images": images[:n]}) for n in (2, 9)
        )
        assert torch.allclose(few, many[:2], atol=1e-5)

    def test_the_rate_follows_the_full_batch_size(self):
        agent = sb.make_agent("unmix-tns", small())
        for size in (200, 8):
            agent.act(batch(size=size))
            assert agent.layers[0].rate == pytest.approx(0.2805, abs=1e-4)


class TestCOMET:
    def test_uniform_predictions_are_unknown_and_teach_nothing(self):
        agent = sb.make_agent("comet", small(0))
        assert agent.act(batch()).argmax(1).tolist() == [10] * 16
        assert torch.equal(weights(agent.model), weights(small(0)))
        assert sb.make_agent("comet:rejects=false", small()).act(batch()).shape == (16, 10)

    @given(SEEDS, st.integers(2, 300), st.floats(0.05, 0.95))
    def test_unknown_wins_above_the_threshold_and_rises_with_entropy(
        self, seed, classes, threshold
    ):
        logits = torch.randn(50, classes, generator=generator(seed)).double()
        logits *= torch.linspace(0, 8, 50)[:, None]
        doubt = torch.distributions.Categorical(logits=logits).entropy() / math.log(classes)
        scores = comet.with_unknown(logits, threshold)
        assert torch.equal(scores.argmax(1), logits.argmax(1).where(doubt <= threshold, classes))
        assert (scores[doubt.argsort(), -1].diff() > -1e-12).all()

    def test_the_contrastive_loss_by_hand(self):
        anchors, labels = torch.eye(2)[[0, 0, 0]], torch.zeros(3)
        assert comet.contrastive_loss(anchors, labels, anchors[:0]) == pytest.approx(
            math.log(2), abs=1e-5
        )
        # One negative in the same place adds a term for each of the three anchors.
        assert comet.contrastive_loss(anchors, labels, anchors[:1]) == pytest.approx(
            math.log(5), abs=1e-5
        )

    def test_the_teacher_takes_a_thousandth_of_the_students_step(self):
        model = small(100)
        agent = sb.make_agent("comet", model, lr=100)
        agent.act(batch())
        step = weights(agent.model) - weights(model)
        assert step.abs().max() > 1e-2
        assert torch.allclose(weights(agent.teacher) - weights(model), step / 1000, atol=2e-6)

    def test_prototypes_are_class_means(self):
        images, labels = batch()["images"], torch.arange(16) % 2
        features = small()[:-1](sb.as_input(images, "cpu"))
        expected = torch.stack([features[0::2].mean(0), features[1::2].mean(0)])[labels]
        running = sb.make_agent("comet", small())
        running.prototypes(features[:8], labels[:8])
        assert torch.allclose(running.prototypes(features[8:], labels[8:]), expected[8:], atol=1e-5)
        fixed = sb.make_agent("comet-p", small(), source=sb.ImageSet(images, labels.numpy()))
        assert torch.allclose(fixed.prototypes(0 * features, labels), expected, atol=1e-5)

    def test_bad_input_is_named(self):
        with pytest.raises(sb.InputError, match="known_below must be less"):
            sb.make_agent("comet:known_below=0.8", small())
        with pytest.raises(sb.InputError, match="index the model's 10 logits"):
            sb.make_agent("comet-p", small(), source=[(batch()["images"][0], 10)])


class TestT3A:
    @pytest.mark.parametrize("kept", [1, 3, 100])
    def test_each_class_is_the_direction_of_its_most_confident_features(self, kept):
        model = small()
        model[-1].bias = nn.Parameter(torch.linspace(-1, 1, 10))
        agent, seen = sb.make_agent("t3a", model, supports=kept), deepcopy(model[-1].weight.data)
        for seed in range(3):
            features = model[:-1](sb.as_input(batch(seed)["images"], "cpu"))
            seen = torch.cat([seen, features])
            seen = seen[
                torch.distributions.Categorical(logits=model[-1](seen).double()).entropy().argsort()
            ]
            labels = model[-1](seen).argmax(1)
            sums = torch.stack([F.normalize(seen[labels == k][:kept]).sum(0) for k in range(10)])
            expected = (features @ F.normalize(sums).T).softmax(1)
            assert torch.allclose(agent.act(batch(seed)), expected, atol=1e-5)
        assert agent.entropies.isfinite().sum() <= 10 * kept
        assert torch.equal(weights(agent.model), weights(model))
