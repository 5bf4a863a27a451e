"""`early_exit=True`, against the same head without it and against the backbone's own work."""

import copy
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from samples import (
    QUIET,
    TOPICS,
    accuracy,
    assert_same,
    count_calls,
    mlp,
    pictures,
    sentences,
    share,
    slow,
    text_model,
    tokenizer,
    vision_model,
)

import natpn_head as natpn
from natpn_head.backends import runtime
from natpn_head.cli import main
from natpn_head.encoding.batches import Pass

pytestmark = pytest.mark.filterwarnings("ignore:This head's thresholds", "ignore:This voids")


def backbone(kind="Bert", head="Model", **sizes):
    """A model of six blocks whose words of one topic have like embeddings."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = text_model(kind, head, **{"num_hidden_layers": 6} | sizes)
        table = model.get_input_embeddings().weight.data
        topics = torch.randn(len(TOPICS), table.shape[1]).repeat_interleave(8, 0)
        table[5:37] = topics + 0.8 * torch.randn_like(topics)
    return model


def attach(model=None, **options):
    return natpn.attach(
        model or backbone(), processor=tokenizer(), **{"early_exit": True} | options
    )


def tickets(rows, seed):
    """Texts of which a third mix two topics, and are then labelled by either."""
    texts, labels = sentences(rows, seed=seed)
    random = np.random.default_rng(seed)
    for row in np.flatnonzero(random.random(rows) < 1 / 3):
        other = random.choice(["food", "sport", "money"])
        texts[row] += " " + " ".join(random.choice(TOPICS[other], 6))
        labels[row] = str(random.choice([labels[row], other]))
    return texts, labels


def unhurried(model, inputs):
    """The prediction that a model works out from all of the backbone, as its other verbs do."""
    scorer = model._scorer()
    return scorer.prediction(scorer.study(scorer.source(inputs), Pass(32, False)))


def with_two_exits(model):
    """The model with its first exit's head asked at both earlier layers, and stricter at the first."""
    first = model._head.cascade.exits[0]
    strict = first.replace(bars=first.bars + torch.tensor([0.0, 0.5]))
    second = first.replace(layer=1, block=4, network=copy.deepcopy(first.network))
    model._head = model._head.replace(cascade=model._head.cascade.replace(exits=[strict, second]))
    return model


TRAINING, FRESH = tickets(600, 0), tickets(600, 1)
STRAYS = sentences(60, ("space",), seed=2)[0]
TRAFFIC = [*FRESH[0][:150], *STRAYS[:20], "", "moon " * 30]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    attach().fit(*TRAINING, **QUIET).save_pretrained(folder := tmp_path_factory.mktemp("head"))
    return folder


@pytest.fixture
def model(saved):
    return natpn.load(saved)


@pytest.fixture(scope="module")
def plain():
    return attach(early_exit=False).fit(*TRAINING, **QUIET)


def test_sure_inputs_skip_the_last_blocks_and_keep_their_answers(model, plain):
    first, last = (count_calls(model.backbone.encoder.layer[i].output) for i in (0, -1))
    ours, theirs = model.predict(FRESH[0]), plain.predict(FRESH[0])
    assert sum(first) == 600
    assert 1 - sum(last) / 600 == pytest.approx(sum(model.exits.values()), abs=0.08)
    assert sum(last) < 400
    assert accuracy(ours, list(theirs.value)) > 0.995
    assert float(ours.confidence.mean()) == pytest.approx(float(theirs.confidence.mean()), abs=0.01)
    last.clear()
    assert share(model.predict(STRAYS), "unfamiliar") == 1
    assert sum(last) == len(STRAYS)
    assert model.evaluate(*FRESH, unfamiliar=STRAYS, **QUIET)["auroc"] > 0.99


@pytest.mark.parametrize("backend", ["torch", "onnx", *slow("onnx-int8")])
def test_an_answer_depends_on_neither_the_batch_nor_the_verb(saved, backend):
    model = with_two_exits(natpn.load(saved, backend=backend))
    p = model.predict(TRAFFIC)
    for other in (model.predict(TRAFFIC, batch_size=1), unhurried(model, TRAFFIC)):
        assert_same(p, other, 1e-4)
        assert p.decision == other.decision
    assert [why.decision for why in model.explain(TRAFFIC[:40])] == p.decision[:40]


def test_rows_that_go_on_are_packed_again_at_each_exit(model):
    calls = [count_calls(block.output) for block in with_two_exits(model).backbone.encoder.layer]
    model.predict([text for text in FRESH[0] if len(text.split()) == 9][:32])
    sizes = [sum(own) for own in calls]
    assert sizes[0] == sizes[1] > sizes[2] == sizes[3] > sizes[4] == sizes[5]
    assert all(len(own) <= 1 for own in calls)


@pytest.mark.parametrize("rates", [{"false_alarm": 0.6}, {"max_error": 0.02}])
def test_a_refusal_always_comes_from_the_whole_backbone(model, plain, rates):
    model.calibrate(*FRESH, **rates, **QUIET)
    if "max_error" in rates:  # so strict that it refuses some of the exit's answers
        model._set_calibration(model._head.calibration.with_confidence_floor(0.985))
    last, left = count_calls(model.backbone.encoder.layer[-1].output), []
    for text in TRAFFIC:
        last.clear()
        left.append(model.predict(text).decision == ["accept"] and not last)
        assert last or left[-1]
    p, went_on = model.predict(TRAFFIC), ~np.array(left)
    assert 0 < sum(left) < len(TRAFFIC) * sum(model.exits.values()) * 0.8
    assert_same(p, unhurried(model, TRAFFIC), 1e-4)
    torch.testing.assert_close(
        p[went_on].aleatoric, plain.predict(TRAFFIC)[went_on].aleatoric, atol=1e-3, rtol=0
    )


def test_the_guarantees_cover_the_exits(model):
    texts, labels = tickets(2400, 3)
    alarms, low, errors, covered = [], [], [], []
    for start in range(0, 2400, 400):
        rows = slice(start, start + 400)
        model.calibrate(texts[rows], labels[rows], false_alarm=0.1, max_error=0.08, **QUIET)
        p = model.predict(FRESH[0], batch_size=600)
        accepted = p.decision == "accept"
        alarms.append(share(p, "unfamiliar"))
        low.append([float((p.familiarity <= level).float().mean()) for level in (0.25, 0.5, 0.75)])
        errors.append(1 - accuracy(p[accepted], np.array(FRESH[1])[accepted]))
        covered.append(
            np.mean([y in own for y, own in zip(FRESH[1], p.label_sets(0.9), strict=True)])
        )
    assert np.mean(alarms) == pytest.approx(0.1, abs=0.03)
    assert np.mean(low, 0) == pytest.approx([0.25, 0.5, 0.75], abs=0.05)
    assert np.mean(errors) < 0.08
    assert np.mean(covered) > 0.87


def test_threads_and_copies_do_not_meet_at_the_gates(model):
    truth, twin = model.predict(TRAFFIC), copy.deepcopy(model)
    with ThreadPoolExecutor(4) as pool:
        for p in pool.map(lambda own: own.predict(TRAFFIC), [model, twin] * 2):
            assert_same(p, truth, 1e-4)
    batch = tokenizer()(TRAFFIC[:9], padding=True, return_tensors="pt")
    torch.testing.assert_close(model.backbone(**batch)[0], backbone()(**batch)[0])
    assert not any(x._forward_hooks or x._forward_pre_hooks for x in model.detach().modules())


def test_exits_are_fitted_again_with_the_head_and_are_shut_while_it_is_stale(model):
    last = count_calls(model.backbone.encoder.layer[-1].output)
    model.update(*sentences(200, ("space",), seed=5), **QUIET)
    last.clear()
    assert set(model.predict(STRAYS).value) == {"space"}
    assert sum(last) < len(STRAYS) / 2
    with torch.no_grad():
        model._head.network.decoder.bias[0] += 1e3
    with pytest.warns(UserWarning, match="stale"):
        assert set(model.predict(STRAYS).value) == {model.classes[0]}


def test_a_kept_classifier_keeps_its_answers_and_its_confidence():
    classifier = backbone("Bert", "ForSequenceClassification", initializer_range=0.08)
    texts, labels = sentences(500)
    batch = tokenizer()(texts, padding=True, return_tensors="pt")
    names = ["food", "sport", "money"]
    targets = torch.tensor([names.index(x) for x in labels])
    optimizer = torch.optim.Adam(classifier.parameters(), 3e-3)
    for rows in torch.arange(480).split(24):
        optimizer.zero_grad()
        classifier(**{n: x[rows] for n, x in batch.items()}, labels=targets[rows]).loss.backward()
        optimizer.step()
    noisy = torch.where(torch.arange(500) % 5 == 0, (targets + 1) % 3, targets)
    model = attach(classifier, keep_classifier=True).fit(texts, noisy, **QUIET)
    fresh = sentences(200, seed=1)[0]
    own = classifier(**tokenizer()(fresh, padding=True, return_tensors="pt")).logits.argmax(1)
    last = count_calls(classifier.bert.encoder.layer[-1].output)
    p = model.predict(fresh)
    assert sum(last) < 150
    assert accuracy(p, [model.classes[i] for i in own]) > 0.99
    assert float(p.confidence.mean()) == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize("backend", ["torch", *slow("onnx", "onnx-int8")])
def test_pictures_leave_unless_they_are_shifted(backend):
    model = natpn.attach(vision_model(), backend=backend, early_exit=True).fit(
        *pictures(330), **QUIET
    )
    fresh, labels = pictures(40, seed=1)
    faulty = [x.resize((8, 8)).resize((32, 32)) for x in fresh[:8]]
    p = model.predict(fresh + faulty)
    assert sum(model.exits.values()) > 0.1
    assert accuracy(p[:40], labels) == 1
    assert "accept" not in p.decision[40:]
    for other in (model.predict(fresh + faulty, batch_size=1), unhurried(model, fresh + faulty)):
        assert_same(p, other)
        assert p.decision == other.decision


@pytest.mark.parametrize("backend", ["onnx", *slow("onnx-int8")])
def test_no_stage_of_a_graph_repeats_an_earlier_ones_work(saved, backend, monkeypatch):
    graphs, session = [], runtime.Session
    monkeypatch.setattr(runtime, "Session", lambda graph: graphs.append(graph) or session(graph))
    with_two_exits(natpn.load(saved, backend=backend)).predict(TRAFFIC[:9])
    nodes = [onnx.load_from_string(graph).graph.node for graph in graphs]
    assert [sum(x.op_type.startswith("MatMul") for x in own) for own in nodes] == [12, 12, 12]


@pytest.mark.slow
def test_an_exported_graph_gives_the_exits_answers(model, tmp_path):
    model.calibrate(*FRESH, max_error=0.05, **QUIET).export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    batch = tokenizer()(TRAFFIC[:60], padding=True, return_tensors="np")
    (found,) = session.run(["log_evidence"], {x.name: batch[x.name] for x in session.get_inputs()})
    np.testing.assert_allclose(found, model.predict(TRAFFIC[:60]).log_evidence, atol=1e-2)


def leaves_as_it_should(model, inputs):
    """Whether rows that pass gates, at which others stop, are read as they are without gates."""
    model.embed(inputs[:2])
    adapter = model._adapter
    batch = adapter.place(adapter.collate(adapter.encode(inputs, False)))
    with torch.no_grad():
        truth = adapter.read(batch, False, False).take([4])
        gates = {0: lambda _: [False, True, False, True, True], 1: lambda _: [False, False, True]}
        found = adapter.read_gated(batch, False, gates).rest
    torch.testing.assert_close(found.tensors(), truth.tensors(), atol=1e-4, rtol=1e-4)
    assert all(a.block < b.block for a, b in pairwise(adapter.depths()))


@pytest.mark.parametrize(
    ("kind", "head"),
    [
        ("MPNet", "Model"),
        ("GPT2", "ForSequenceClassification"),
        ("Llama", "Model"),
        ("T5", "EncoderModel"),
        *slow(("DistilBert", "Model"), ("Roberta", "Model"), ("DebertaV2", "Model")),
    ],
)
def test_chains_of_text_blocks(kind, head):
    leaves_as_it_should(attach(backbone(kind, head), keep_classifier="For" in head), TRAFFIC[:5])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_vit", {"img_size": 32}),
        ("test_convnext2", {"depths": (2, 2, 2, 2)}),
        *slow(("efficientnet_b0", {})),
    ],
)
def test_chains_of_picture_blocks(name, options):
    model = natpn.attach(timm.create_model(name, **options), early_exit=True)
    leaves_as_it_should(model, list(torch.randn(5, 3, 32, 32)))


@pytest.mark.parametrize("rows", [90, 400])
def test_where_nothing_can_leave_fit_says_so_and_the_head_is_the_usual_one(rows):
    texts = sentences(rows)[0]
    labels = np.random.default_rng(0).integers(3, size=rows)
    with pytest.warns(UserWarning, match="held-out rows" if rows == 90 else "too seldom"):
        model = attach().fit(texts, labels, **QUIET)
    assert model.exits == {}
    usual = attach(early_exit=False).fit(texts, labels, **QUIET)
    assert torch.equal(model.predict(TRAFFIC).probs, usual.predict(TRAFFIC).probs)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"task": "regression"}, "regression"),
        ({"long_texts": "chunk"}, "chunk"),
        ({"pooling": "none"}, "pooling"),
        ({"config": natpn.HeadConfig.paper()}, "paper"),
    ],
)
def test_options_that_allow_no_exit_are_refused(options, named):
    with pytest.raises(ValueError, match=f"early_exit=True.*{named}"):
        attach(**options)


def test_backbones_that_are_no_chain_are_refused_by_name(model):
    with pytest.raises(ValueError, match="distinct blocks, and this AlbertModel"):
        attach(backbone("Albert")).fit(*TRAINING, **QUIET)
    with pytest.raises(ValueError, match="this BloomModel passes values around"):
        attach(backbone("Bloom")).fit(*TRAINING, **QUIET)
    with pytest.raises(ValueError, match="texts and pictures, and this Sequential"):
        natpn.attach(mlp(), early_exit=True).fit(torch.randn(40, 6), [0, 1] * 20, **QUIET)
    with pytest.raises(ValueError, match="not per token"):
        attach().fit([["tea", "ball"]] * 9, [["food", "sport"]] * 9, **QUIET)
    with pytest.raises(ValueError, match="ensemble"):
        natpn.ensemble([model, model])


def test_the_command_line_fits_exits(tmp_path, capsys):
    backbone().save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "rows.csv").write_text(
        "\n".join(["text,label", *map(",".join, zip(*TRAINING, strict=True))]), "utf-8"
    )
    with pytest.raises(SystemExit):
        main(
            [
                "fit",
                *(str(tmp_path / x) for x in ("model", "rows.csv")),
                "--out",
                str(tmp_path / "head"),
                "--early-exit",
            ]
        )
    assert "after block 2 of 6" in capsys.readouterr().err
    assert natpn.load(tmp_path / "head").exits
