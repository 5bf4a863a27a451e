import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from samples import (
    QUIET,
    TASKS,
    accuracy,
    assert_same,
    count_calls,
    mlp,
    same_weights,
    sentences,
    slow,
    task_data,
    text_model,
    tokenizer,
    weights_of,
)
from scipy import stats

import natpn_head as natpn
from natpn_head import HeadConfig
from natpn_head.fitting.training.epochs import Trainer, held_up

FAST = {"epochs": 16, "backbone_learning_rate": 0.01, "learning_rate": 0.01}


@pytest.mark.parametrize(
    "config", [HeadConfig(**FAST), HeadConfig.paper(latent_dim=4, **FAST)], ids=["default", "paper"]
)
@pytest.mark.parametrize(
    "task", ["regression", *slow(*(task for task in TASKS if task != "regression"))]
)
def test_training_the_backbone_beats_freezing_it(task, config):
    x, y = task_data(task, 1500, width=24)
    backbone = mlp(24)
    frozen = (
        natpn.attach(backbone, task)
        .fit(x[:1000], y[:1000], **QUIET)
        .evaluate(x[1000:], y[1000:], **QUIET)
    )
    model = natpn.attach(backbone, task, config=config).fit(
        x[:1000], y[:1000], train_backbone=True, **QUIET
    )
    joint = model.evaluate(x[1000:], y[1000:], **QUIET)
    assert joint["log_loss"] < frozen["log_loss"] - 0.1
    # The threshold is the second lowest of as few as 50 held-out rows.
    assert joint["false_alarms"] < stats.beta(2, 49).ppf(0.999)
    assert joint["coverage_90"] > 0.8


def test_the_loss_reaches_the_backbone_through_a_density_that_follows_it(monkeypatch):
    x, y = task_data("classification", 600)
    losses, seen = Trainer._losses, []

    def watched(trainer, reading, targets):
        network = trainer._network
        if reading.latent.requires_grad:
            latent = reading.latent.detach().requires_grad_()
            estimate, log_evidence = network(replace(reading, latent=latent))
            posterior = network.family.posterior(
                estimate.detach(), held_up(network.family, log_evidence)
            )
            loss = network.family.bayesian_loss(posterior, targets, 0.0).sum()
            pull = torch.autograd.grad(loss, latent)[0].norm()
            seen.append((float(pull), float(log_evidence.detach().median())))
        return losses(trainer, reading, targets)

    monkeypatch.setattr(Trainer, "_losses", watched)
    config = HeadConfig(epochs=8, patience=8, backbone_learning_rate=0.01)
    natpn.attach(mlp(), config=config).fit(x, y, train_backbone=True, **QUIET)
    pulls, evidence = torch.tensor(seen[len(seen) // 2 :]).T
    assert pulls.median() > 1e-3
    assert evidence.median() > math.log(30 * 3)


def test_only_the_last_blocks_train_and_they_are_saved(tmp_path):
    text_model().save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    model, (texts, labels) = (
        natpn.attach(tmp_path / "base", config=HeadConfig(epochs=2)),
        sentences(300),
    )
    model.fit(texts, labels, train_backbone=1, **QUIET).save_pretrained(tmp_path / "head")
    (saved,) = (tmp_path / "head").glob("backbone-*")
    assert {name[:15] for name in load_file(saved)} == {"encoder.layer.1"}
    assert all(p.requires_grad and p.grad is None for p in model.backbone.parameters())
    assert_same(natpn.load(tmp_path / "head").predict(texts), model.predict(texts))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_trains_its_own_weights(dtype, tmp_path):
    text_model("Bert", "ForSequenceClassification").to(dtype).save_pretrained(tmp_path / "base")
    base = natpn.attach(tmp_path / "base").backbone
    backbone = peft.get_peft_model(
        base, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"])
    )
    before, (texts, labels) = weights_of(backbone), sentences(300)
    model = natpn.attach(backbone, processor=tokenizer(), config=HeadConfig(epochs=2))
    model.fit(texts, labels, train_backbone=True, **QUIET).save_pretrained(tmp_path / "head")
    changed = [
        name for name, x in backbone.state_dict().items() if not torch.equal(x, before[name])
    ]
    assert changed
    assert all("lora" in name for name in changed)
    assert_same(natpn.load(tmp_path / "head").predict(texts), model.predict(texts))


def test_per_token_labels_train_too():
    texts, topics = sentences(120)
    tags = [[topic] * len(text.split()) for text, topic in zip(texts, topics, strict=True)]
    model = natpn.attach(text_model(), processor=tokenizer(), config=HeadConfig(epochs=4))
    assert accuracy(model.fit(texts, tags, train_backbone=True, **QUIET).predict(texts), tags) > 0.9


@pytest.mark.parametrize(("train_backbone", "interrupted_at"), [(False, 8), (True, 40)])
def test_an_interrupted_fit_resumes_to_the_same_head(train_backbone, interrupted_at, tmp_path):
    x, y = task_data("classification", 400)

    def start():
        torch.manual_seed(0)
        model = natpn.attach(mlp(), config=HeadConfig(epochs=4))
        return model, count_calls(model.backbone)

    whole, all_calls = start()
    whole.fit(x, y, train_backbone=train_backbone, **QUIET)
    model, calls = start()
    before = weights_of(model.backbone)

    def interrupt(*_):
        if len(calls) == interrupted_at:
            raise KeyboardInterrupt

    model.backbone.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(x, y, train_backbone=train_backbone, cache_dir=tmp_path, **QUIET)
    assert same_weights(model.backbone, before)
    resumed, calls = start()
    resumed.fit(x, y, train_backbone=train_backbone, cache_dir=tmp_path, **QUIET)
    assert len(calls) <= len(all_calls) - interrupted_at // 2
    assert_same(resumed.predict(x), whole.predict(x), 1e-5)


def test_the_cache_never_serves_other_weights_data_or_damage(tmp_path):
    (x, y), backbone = task_data("classification", 64), mlp()

    def check(inputs, **options):
        cached = natpn.attach(backbone, **options).fit(inputs, y, cache_dir=tmp_path, **QUIET)
        assert_same(
            cached.predict(x),
            natpn.attach(backbone, **options).fit(inputs, y, **QUIET).predict(x),
            0,
        )

    check(x)
    for file in tmp_path.rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-8] + bytes(8))
    check(x)
    check(x.flip(0))
    check(x, processor=lambda row: 2 * row)
    check(x, layer="1")
    backbone[1] = torch.nn.Tanh()
    check(x)
    backbone[0].weight.data[2, 3] += 1
    check(x)


@pytest.mark.slow
def test_two_processes_give_the_one_process_result(tmp_path):
    script, launcher = Path(__file__).with_name("launched.py"), ["-m", "torch.distributed.run"]
    launcher += [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    for name, prefix in (("one", []), ("two", launcher)):
        subprocess.run([sys.executable, *prefix, script, tmp_path / name], check=True, timeout=280)
    one, two = load_file(tmp_path / "one"), load_file(tmp_path / "two")
    assert two.pop("rows read") < 0.6 * one.pop("rows read")
    torch.testing.assert_close(two, one, atol=0.02, rtol=0.01)
