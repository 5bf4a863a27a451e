import contextlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import timm
import torch
import transformers
from samples import (
    QUIET,
    TASKS,
    assert_same,
    blobs,
    mlp,
    pictures,
    sentences,
    task_data,
    text_model,
    tokenizer,
    vision_model,
)

import natpn_head as natpn
from natpn_head import HeadConfig, NatPNHead

X, Y = blobs(120)


@pytest.fixture
def saved(tmp_path):
    NatPNHead().fit(X, Y, **QUIET).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "config",
    [
        HeadConfig(),
        HeadConfig(flow_layers=2, epochs=2, latent_dim=3),
        HeadConfig.paper(flow="maf", epochs=2, flow_layers=2),
    ],
)
@pytest.mark.parametrize("task", TASKS)
def test_a_loaded_head_is_the_same_head(task, config, tmp_path):
    x, y = task_data(task, 120)
    head = NatPNHead(task, config).fit(x, y, **QUIET)
    head.save_pretrained(tmp_path)
    loaded = natpn.load(tmp_path)
    assert loaded.predict(x).to_records() == head.predict(x).to_records()
    assert loaded.head_config == config
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors", ".md"}


@pytest.mark.slow
def test_a_new_process_predicts_the_same_despite_a_random_pooler(tmp_path):
    text_model("Roberta", "ForMaskedLM").save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    texts, labels = sentences()
    model = natpn.attach(tmp_path / "base").fit(texts, labels, **QUIET)
    model.save_pretrained(tmp_path / "head")
    assert not list((tmp_path / "head").glob("backbone-*"))
    code = "import sys, json, natpn_head; model = natpn_head.load(sys.argv[1])\n"
    code += "print(json.dumps(model.predict(sys.argv[2:]).to_records()))"
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "head", *texts[:5]])
    assert json.loads(printed) == model.predict(texts[:5]).to_records()
    again = transformers.AutoModel.from_pretrained(tmp_path / "base")
    assert natpn.load(tmp_path / "head", again).backbone is again
    text_model("Roberta", "ForMaskedLM").save_pretrained(tmp_path / "base")
    with pytest.raises(ValueError, match="other weights"):
        natpn.load(tmp_path / "head")
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(OSError, match="backbone="):
        natpn.load(tmp_path / "head")


@pytest.mark.parametrize("options", [{}, {"in_chans": 1, "num_classes": 0, "global_pool": "max"}])
def test_a_timm_model_without_a_source_is_saved_whole(options, tmp_path):
    images, labels = pictures()
    model = natpn.attach(vision_model(**options)).fit(images, labels, **QUIET)
    model.save_pretrained(tmp_path)
    assert_same(natpn.load(tmp_path).predict(images), model.predict(images), 0)
    with pytest.raises(ValueError, match="other weights"):
        natpn.load(tmp_path, vision_model(**options))


def test_a_timm_folder_is_named_not_copied(tmp_path):
    timm.models._hub.save_for_hf(vision_model(), tmp_path / "base", safe_serialization=True)
    images, labels = pictures()
    model = natpn.attach(tmp_path / "base").fit(images, labels, **QUIET)
    model.save_pretrained(tmp_path / "head")
    assert not list((tmp_path / "head").glob("backbone-*"))
    assert_same(natpn.load(tmp_path / "head").predict(images), model.predict(images), 0)


def test_code_that_cannot_be_saved_is_asked_for(tmp_path):
    backbone, options = mlp(8), {"processor": lambda row: row / 2}
    model = natpn.attach(backbone, **options).fit(X, Y, **QUIET)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="processor="):
        natpn.load(tmp_path, backbone)
    with pytest.raises(ValueError, match="backbone=module"):
        natpn.load(tmp_path, **options)
    assert_same(natpn.load(tmp_path, backbone, **options).predict(X), model.predict(X), 0)
    with pytest.warns(UserWarning, match="saved weights"):
        assert_same(natpn.load(tmp_path, mlp(8), **options).predict(X), model.predict(X), 0)
    with pytest.raises(ValueError, match="other weights"):
        natpn.load(tmp_path, mlp(9), **options)


def test_the_memory_file_may_be_deleted(saved):
    expected, (memory,) = natpn.load(saved).predict(X), saved.glob("memory-*")
    memory.unlink()
    natpn.load(saved).calibrate(X, **QUIET).save_pretrained(saved)
    head = natpn.load(saved)
    assert_same(head.predict(X), expected, 0)
    for verb in (head.update, head.evaluate):
        with pytest.raises(FileNotFoundError, match=memory.name):
            verb(X, Y)


@pytest.mark.parametrize("pattern", ["*.json", "head-*", "memory-*"])
def test_a_cut_file_is_named(saved, pattern):
    (file,) = saved.glob(pattern)
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"{file.name} is cut"):
        natpn.load(saved)


def test_a_newer_format_or_a_wrong_folder_says_so(saved):
    manifest = saved / "natpn_config.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="newer"):
        natpn.load(saved)
    with pytest.raises(FileNotFoundError, match="no folder"):
        natpn.load(saved / "absent")
    with pytest.raises(FileNotFoundError, match="not a saved head"):
        natpn.load(saved.parent)


def test_saving_again_replaces_only_our_own_files(saved):
    (saved / "README.md").write_text("my notes")
    (saved / "head-mine.safetensors").write_text("my file")
    NatPNHead().fit(X, Y + 3, **QUIET).save_pretrained(saved)
    assert natpn.load(saved).classes == [3, 4, 5]
    assert (saved / "README.md").read_text() == "my notes"
    assert (saved / "head-mine.safetensors").read_text() == "my file"
    assert len(list(saved.iterdir())) == 5


def test_a_save_that_stops_at_any_step_leaves_a_whole_head(saved, monkeypatch):
    newer, move, found = NatPNHead().fit(X + 1, Y + 3, **QUIET), os.replace, set()
    for allowed in range(8):
        steps = iter(range(allowed))

        def failing(*paths, steps=steps):
            if next(steps, None) is None:
                raise OSError("No space left on device")
            move(*paths)

        with monkeypatch.context() as patch, contextlib.suppress(OSError):
            patch.setattr(Path, "replace", failing)
            newer.save_pretrained(saved)
        found.add(tuple(natpn.load(saved).update(X[:3], Y[:3] * 0 + 9, **QUIET).classes))
    assert found == {(0, 1, 2, 9), (3, 4, 5, 9)}


def test_labels_stay_text_in_the_model_card(tmp_path):
    NatPNHead().fit(X, ["<script>", "```\n# big", "b"] * 40, **QUIET).save_pretrained(tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert json.loads(card.splitlines()[-1]) == ["<script>", "```\n# big", "b"]
    assert "<script>" not in card


def test_a_tilde_means_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    model = natpn.attach(mlp(8)).fit(X, Y, cache_dir="~/cache", **QUIET)
    model.save_pretrained("~/head")
    model.evaluate(X + 0.1, Y, 9 * X, **QUIET).save_html("~/report.html")
    assert natpn.load("~/head", model.backbone).classes == [0, 1, 2]
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_readers_get_one_whole_head_beside_two_writers(saved):
    heads = [NatPNHead().fit(X + shift, Y + shift, **QUIET) for shift in (0, 3)]

    def read():
        for _ in range(40):
            head = natpn.load(saved)
            assert_same(head.predict(X), heads[head.classes[0] > 0].predict(X), 0)
            assert head._head.memory.kept is not None

    def write(head):
        for _ in range(25):
            head.save_pretrained(saved)

    with ThreadPoolExecutor(3) as pool:
        for job in [pool.submit(read), *(pool.submit(write, head) for head in heads)]:
            job.result()
    assert len(list(saved.iterdir())) == 4


def test_what_a_killed_save_left_is_cleared(saved, tmp_path_factory):
    other = tmp_path_factory.mktemp("other")
    NatPNHead().fit(X + 1, Y, **QUIET).save_pretrained(other)
    before = sorted(saved.iterdir())
    for file in other.glob("*.safetensors"):
        shutil.copy(file, saved)
    shutil.copytree(other, saved / ".saving-k1ll3d.partial")
    (saved / ".natpn_config.json.0a1b2c3d.partial").write_text("{")
    (saved / ".saving.lock").touch()
    natpn.load(saved).save_pretrained(saved)
    assert sorted(saved.iterdir()) == before


def test_a_full_disk_is_an_os_error_that_names_the_folder(saved):
    resource, head = pytest.importorskip("resource"), NatPNHead().fit(X, Y + 3, **QUIET)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match=saved.name):
            head.save_pretrained(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert natpn.load(saved).classes == [0, 1, 2]
    assert len(list(saved.iterdir())) == 4


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("head.labels.classes", [9, 0, 1, 2]),
        ("head.labels.classes", [0, 0, 2]),
        ("head.labels.classes", "abc"),
        ("head.labels.shape", [2]),
        ("head.network.width", 9),
        ("head.network.width", "8"),
        ("head.network.family.classes", 4),
        ("head.network.decoder", None),
        ("head.network.evidence.gaps.weights", {"tensor": "sketching"}),
        ("head.calibration.signal_widths", [["evidence", 1]]),
        ("memory.classes", 2),
        ("task", "regression"),
        ("stale", "no"),
    ],
)
def test_a_manifest_that_contradicts_its_tensors_is_refused(saved, place, value):
    manifest = inner = json.loads((saved / "natpn_config.json").read_text())
    *parents, name = place.split(".")
    for parent in parents:
        inner = inner[parent]
    assert name in inner
    inner[name] = value
    (saved / "natpn_config.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=r"natpn_config\.json"):
        natpn.load(saved)


def test_an_ensemble_takes_a_backbone_for_each_member(tmp_path):
    backbones = [mlp(8), torch.nn.Sequential(torch.nn.Linear(8, 5), torch.nn.Tanh())]
    joined = natpn.ensemble([natpn.attach(each).fit(X, Y, **QUIET) for each in backbones])
    joined.save_pretrained(tmp_path)
    assert_same(natpn.load(tmp_path, backbones).predict(X), joined.predict(X), 0)
    with pytest.raises(ValueError, match="2 members"):
        natpn.load(tmp_path, backbones[:1])
