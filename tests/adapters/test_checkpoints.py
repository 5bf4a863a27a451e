"""Checkpoints as their libraries write them open rightly, or are refused with the cause."""

import json
import subprocess

import peft
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from samples import QUIET, assert_same, mlp, pictures, sentences, text_model, tokenizer

import natpn_head as natpn

pytestmark = pytest.mark.filterwarnings("ignore:Only")
TEXTS, LABELS = sentences(45)


def saved(folder, model=None):
    (model or text_model()).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def test_missing_weights_are_an_error_but_a_missing_pooler_is_not(tmp_path):
    assert natpn.attach(saved(tmp_path, text_model("Bert", "ForMaskedLM")))
    weights = load_file(file := tmp_path / "model.safetensors")
    save_file({f"other.{name}": x.clone() for name, x in weights.items()}, file, {"format": "pt"})
    with pytest.raises(ValueError, match=r"missing weights.*'other\."):
        natpn.attach(tmp_path)
    with pytest.raises(ValueError, match="missing weights"):
        natpn.attach(saved(tmp_path / "dpr", text_model("DPR", "ContextEncoder")))


def test_a_model_with_code_of_its_own_is_not_replaced_by_the_stock_class(tmp_path):
    config = json.loads((file := saved(tmp_path) / "config.json").read_text())
    own = {"architectures": ["OwnModel"], "auto_map": {"AutoModel": "own.OwnModel"}}
    file.write_text(json.dumps(config | own))
    with pytest.raises(ValueError, match="code of its own"):
        natpn.attach(tmp_path)


def test_offloaded_weights_are_refused_at_attach(tmp_path):
    places = dict.fromkeys(("embeddings", "encoder.layer.0", "pooler"), "cpu")
    backbone = transformers.AutoModel.from_pretrained(
        saved(tmp_path), device_map=places | {"encoder.layer.1": "disk"}, offload_folder=tmp_path
    )
    with pytest.raises(ValueError, match="offloaded"):
        natpn.attach(backbone)


def test_a_bfloat16_checkpoint_runs_in_float32_unless_asked(tmp_path):
    folder = saved(tmp_path / "model", text_model().bfloat16())
    model = natpn.attach(folder).fit(TEXTS, LABELS, **QUIET)
    model.save_pretrained(head := tmp_path / "head")
    assert not list(head.glob("backbone-*"))
    assert model.backbone.dtype == natpn.load(head).backbone.dtype == torch.float32
    for dtype in ("auto", "bfloat16", torch.bfloat16):
        assert natpn.attach(folder, dtype=dtype).backbone.dtype == torch.bfloat16
    halved = natpn.load(head, dtype="bfloat16")
    assert halved.backbone.dtype == torch.bfloat16
    assert halved.predict(TEXTS).value == model.predict(TEXTS).value


def test_options_that_do_not_apply_are_refused(tmp_path):
    for backbone, options in [
        (saved(tmp_path), {"revision": "v1"}),
        (tmp_path, {"dtype": "int8"}),
        (text_model(), {"dtype": torch.bfloat16}),
        (mlp(), {"prompt": "query: "}),
    ]:
        with pytest.raises(ValueError, match=f"{next(iter(options))}="):
            natpn.attach(backbone, **options)


def test_a_peft_adapters_folder(tmp_path):
    base = transformers.AutoModel.from_pretrained(saved(tmp_path / "base"))
    settings = peft.LoraConfig(target_modules=["value"], init_lora_weights=False)
    (adapted := peft.get_peft_model(base, settings)).save_pretrained(tmp_path / "lora")
    model = natpn.attach(tmp_path / "lora").fit(TEXTS, LABELS, **QUIET)
    torch.testing.assert_close(model.embed(TEXTS), natpn.attach(adapted).embed(TEXTS))
    model.save_pretrained(tmp_path / "head")
    assert_same(natpn.load(tmp_path / "head").predict(TEXTS), model.predict(TEXTS))


def test_a_mixture_of_experts_is_read_at_its_last_token():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 2}
    backbone = text_model("Mixtral", **sizes)
    for length in range(4, 12):
        ids = torch.randint(5, 40, (length,))
        truth = backbone(ids[None]).last_hidden_state[:, -1]
        torch.testing.assert_close(natpn.attach(backbone).embed([ids]), truth, atol=1e-4, rtol=0)


@pytest.mark.parametrize("form", ["tensor", "list", "batch"])
def test_a_function_may_preprocess_texts(form, tmp_path):
    own = tokenizer()
    function = {
        "tensor": lambda text: torch.tensor(own(f"sun {text}")["input_ids"]),
        "list": lambda text: own(f"sun {text}")["input_ids"],
        "batch": lambda text: own(f"sun {text}", return_tensors="pt"),
    }[form]
    model = natpn.attach(saved(tmp_path), processor=function).fit(TEXTS, LABELS, **QUIET)
    model.save_pretrained(tmp_path / "head")
    truth = natpn.attach(tmp_path, prompt="sun ").embed(TEXTS)
    torch.testing.assert_close(
        natpn.load(tmp_path / "head", processor=function).embed(TEXTS), truth
    )


@pytest.mark.parametrize(("arguments", "safe"), [({}, True), ({"depth": 1}, False)])
def test_a_timm_folder_is_found_again_with_its_arguments(arguments, safe, tmp_path):
    backbone = timm.create_model("test_vit", num_classes=3, **arguments)
    timm.models._hub.save_for_hf(backbone, tmp_path, model_args=arguments, safe_serialization=safe)
    images, labels = pictures(12)
    model = natpn.attach(tmp_path).fit(images, labels, **QUIET)
    model.save_pretrained(tmp_path / "head")
    assert not list(tmp_path.glob("head/backbone-*"))
    assert_same(natpn.load(tmp_path / "head").predict(images), model.predict(images))


def test_a_timm_model_saved_by_transformers(tmp_path):
    settings = timm.get_pretrained_cfg("test_resnet").to_dict()
    config = transformers.TimmWrapperConfig(
        architecture="test_resnet", num_labels=3, pretrained_cfg=settings
    )
    (backbone := transformers.TimmWrapperForImageClassification(config)).save_pretrained(tmp_path)
    images, labels = pictures(12)
    model = natpn.attach(tmp_path).fit(images, labels, **QUIET)
    truth = natpn.attach(backbone.timm_model).embed(images)
    torch.testing.assert_close(model.embed(images), truth, atol=1e-4, rtol=0)
    model.save_pretrained(tmp_path / "head")
    assert_same(natpn.load(tmp_path / "head").predict(images), model.predict(images))


def test_a_head_survives_git_with_the_line_ends_of_windows(tmp_path):
    model = natpn.attach(saved(tmp_path / "model")).fit(TEXTS, LABELS, **QUIET)
    model.save_pretrained(tmp_path / "head")
    git = "git -c user.name=t -c user.email=t@example.invalid"
    for words in ("init", "add .", "commit -m head", "clone -c core.autocrlf=true . ../clone"):
        subprocess.run(f"{git} {words}".split(), cwd=tmp_path / "head", check=True)
    assert_same(natpn.load(tmp_path / "clone").predict(TEXTS), model.predict(TEXTS))
