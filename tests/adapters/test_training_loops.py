"""Users' own loops, Trainer and the pipeline."""

import warnings

import datasets
import pytest
import torch
import transformers
from samples import (
    QUIET,
    accuracy,
    blobs,
    mlp,
    same_weights,
    sentences,
    share,
    text_model,
    tokenizer,
    vision_model,
    weights_of,
)

import natpn_head as natpn

TEXTS, LABELS = sentences(96)


def fitted(kind="Bert", head="Model"):
    torch.manual_seed(0)
    return natpn.attach(text_model(kind, head), processor=tokenizer()).fit(TEXTS, LABELS, **QUIET)


def trainer(model, folder, **settings):
    rows = datasets.Dataset.from_dict(
        {"text": TEXTS, "label": [model.classes.index(x) for x in LABELS]}
    )
    rows = rows.map(lambda row: tokenizer()(row["text"]))
    quiet = {"report_to": [], "use_cpu": True, "disable_tqdm": True, "logging_strategy": "no"}
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(folder, **quiet, **settings),
        data_collator=transformers.DataCollatorWithPadding(tokenizer()),
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=lambda p: {"accuracy": (p.predictions[0].argmax(1) == p.label_ids).mean()},
    )


@pytest.mark.parametrize("config", [None, natpn.HeadConfig.paper(epochs=3)])
@pytest.mark.parametrize("unfreeze", [False, True])
def test_a_plain_loop_lowers_the_loss_and_asks_for_refresh(unfreeze, config, tmp_path):
    backbone, (x, y) = mlp(8), blobs(1400, gap=3)
    model, weights = (
        natpn.attach(backbone, config=config).fit(x[:200], y[:200], **QUIET),
        weights_of(backbone),
    )
    model.calibrate(x[200:400], **QUIET)
    if unfreeze:
        model.unfreeze()
    optimizer, losses = torch.optim.Adam(model.train().parameters(), 0.003, fused=True), []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append(model(x[:200], labels=y[:200]).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.97 * losses[0]
    assert same_weights(backbone, weights) != unfreeze
    assert model.guarantees is None
    with pytest.warns(UserWarning, match="refresh"):
        before = model.predict(x[900:])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        after = model.refresh(x[:900], **QUIET).predict(x[900:])
        model.save_pretrained(tmp_path)
        assert (
            natpn.load(tmp_path, mlp(8) if unfreeze else backbone).predict(x[900:]).value
            == after.value
        )
    assert after.value == before.value
    assert 0.01 < share(after, "unfamiliar") < 0.11


def test_unfreezing_blocks_leaves_the_others_and_their_batch_norm():
    backbone = vision_model()
    model = natpn.attach(backbone).fit(torch.randn(30, 3, 32, 32), [0, 1] * 15, **QUIET)
    early = weights_of(backbone.layer1)
    model.unfreeze(1).train()(
        torch.randn(4, 3, 32, 32), labels=torch.tensor([0, 1, 0, 1])
    ).loss.backward()
    assert {n.split(".")[0] for n, p in backbone.named_parameters() if p.grad is not None} == {
        "layer4"
    }
    assert same_weights(backbone.layer1, early)
    with pytest.raises(ValueError, match="last 99 blocks"):
        model.unfreeze(99)
    assert all(p.requires_grad for p in model.detach().parameters())


def test_trainer_evaluates_saves_tied_weights_and_resumes(tmp_path):
    settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-3}
    whole, resumed = (fitted("T5", "ForConditionalGeneration").unfreeze() for _ in range(2))
    start, running = weights_of(whole.backbone), trainer(whole, tmp_path, **settings)
    running.train()
    metrics = running.evaluate()
    assert metrics["eval_accuracy"] > 0.8
    assert metrics["eval_loss"] < 1
    assert not same_weights(whole.backbone, start)
    trainer(resumed, tmp_path / "again", **settings).train(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
    assert accuracy(whole.refresh(sentences(seed=1)[0], **QUIET).predict(TEXTS), LABELS) > 0.8


def test_accumulation_gives_the_same_step(tmp_path):
    def step(size, steps):
        model = fitted().unfreeze()
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        settings = {
            "max_steps": 1,
            "optim": "sgd",
            "learning_rate": 30.0,
            "max_grad_norm": 0,
            "save_strategy": "no",
        }
        trainer(
            model,
            tmp_path,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=steps,
            **settings,
        ).train()
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before

    whole = step(8, 1)
    assert whole.abs().max() > 1e-4
    torch.testing.assert_close(step(2, 4), whole, atol=1e-5, rtol=1e-2)


def test_pipeline_reports_uncertainty():
    model = fitted()
    pipe, p = natpn.pipeline(model), model.predict(TEXTS[0])
    assert isinstance(pipe, transformers.Pipeline)
    expected = {
        "label": "food",
        "score": p.confidence.item(),
        "familiarity": p.familiarity.item(),
        "decision": p.decision[0],
    }
    assert pipe(TEXTS[0]) == [expected]
    assert [row["label"] for row in pipe(TEXTS[:5], batch_size=2)] == model.predict(TEXTS[:5]).value
    assert "BertModel" in repr(pipe)
