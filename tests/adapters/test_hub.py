"""Against a Hub that is simulated in this process."""

import base64
import hashlib
import json
import re
import time

import huggingface_hub
import pytest
import timm
import torch
import transformers
from huggingface_hub.utils import _http
from samples import QUIET, assert_same, pictures, sentences, text_model, tokenizer, vision_model

import natpn_head as natpn

pytestmark = pytest.mark.filterwarnings("ignore:Only")
httpx = getattr(_http, "httpx2", None) or _http.httpx
TEXTS, LABELS = sentences(45)
COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub:
    def __init__(self, root):
        self.root, self.token, self.refusal, self.failing = root, None, "RepoNotFound", None

    def folder(self, name, revision="main"):
        return self.root / name / COMMITS.get(revision, revision)

    def __call__(self, request):
        path = request.url.path
        if self.failing == "no network":
            raise httpx.ConnectError("No route.")
        if self.token and request.headers.get("authorization") != f"Bearer {self.token}":
            return httpx.Response(401, headers={"X-Error-Code": self.refusal})
        if self.failing and self.failing[1] in path:
            return httpx.Response(self.failing[0])
        if found := re.fullmatch(r"/(org/\w+)/resolve/([^/]+)/(.+)", path):
            return self.download(request, self.folder(found[1], found[2]), found[3])
        if found := re.fullmatch(r"/api/models/(org/\w+)(?:/(\w+)/([^/]+))?.*", path):
            return self.api(request, found[1], found[2], self.folder(found[1], found[3] or "main"))
        if path == "/api/repos/create":
            self.created = json.loads(request.read())
            return httpx.Response(
                200, json={"url": f"https://huggingface.co/org/{self.created['name']}"}
            )
        return httpx.Response(200, json={}) if "validate" in path else httpx.Response(404)

    def download(self, request, folder, file):
        headers = {"X-Repo-Commit": folder.name}
        if not (folder / file).is_file():
            return httpx.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        body = (folder / file).read_bytes()
        headers |= {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": str(len(body))}
        return httpx.Response(200, headers=headers, content=body * (request.method == "GET"))

    def api(self, request, name, verb, folder):
        files = [x for x in folder.rglob("*") if x.is_file()]
        names = [x.relative_to(folder).as_posix() for x in files]
        if verb == "tree":
            entries = [
                {
                    "type": "file",
                    "path": n,
                    "size": x.stat().st_size,
                    "oid": hashlib.sha1(x.read_bytes()).hexdigest(),
                }
                for n, x in zip(names, files, strict=True)
            ]
            return httpx.Response(200, json=entries)
        if verb == "preupload":
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return httpx.Response(
                200, json={"files": [x | plain for x in json.loads(request.read())["files"]]}
            )
        if verb == "commit":
            for line in map(json.loads, request.read().splitlines()[1:]):
                (path := folder / line["value"]["path"]).parent.mkdir(parents=True, exist_ok=True)
                if line["key"] == "file":
                    path.write_bytes(base64.b64decode(line["value"]["content"]))
                else:
                    path.unlink()
            url = f"https://huggingface.co/{name}/commit/{folder.name}"
            return httpx.Response(200, json={"commitUrl": url, "commitOid": folder.name})
        siblings = [{"rfilename": name} for name in names]
        return httpx.Response(200, json={"id": name, "sha": folder.name, "siblings": siblings})


def publish(folder, pooling):
    text_model().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": pooling}))
    stage = {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}
    (folder / "modules.json").write_text(json.dumps([stage]))
    return natpn.attach(folder).embed(TEXTS)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub, constants = Hub(tmp_path / "hub"), huggingface_hub.constants
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    hooks = {"request": [_http.hf_request_event_hook]}
    huggingface_hub.set_client_factory(
        lambda: httpx.Client(transport=httpx.MockTransport(hub), event_hooks=hooks)
    )
    hub.latents = publish(hub.folder("org/model"), "cls")
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("file", ["config.json", "1_Pooling", "tokenizer_config"])
def test_a_failed_request_is_not_an_absent_file(status, file, hub):
    hub.failing = (status, file)
    with pytest.raises(OSError, match="Could not ask the Hub"):
        natpn.attach("org/model").embed(TEXTS)


def test_a_mirror_says_only_404_of_an_absent_file(hub, monkeypatch):
    hub.failing = (404, "sentence")
    natpn.attach("org/model")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    torch.testing.assert_close(natpn.attach("org/model").embed(TEXTS), hub.latents)


@pytest.mark.parametrize("failing", ["offline", "no network", (429, "modules"), (503, "")])
def test_a_pooling_that_the_hub_cannot_tell_is_not_guessed(failing, hub, monkeypatch):
    backbone = transformers.AutoModel.from_pretrained("org/model")
    transformers.AutoTokenizer.from_pretrained("org/model")
    with monkeypatch.context() as outage:
        outage.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", failing == "offline")
        outage.setattr(hub, "failing", failing)
        for given in ("org/model", backbone):
            with pytest.raises(OSError, match=r'Could not ask the Hub.*pooling="mean"'):
                natpn.attach(given)
            with pytest.warns(UserWarning, match="Could not ask the Hub.*length limit"):
                model = natpn.attach(given, pooling="cls")
            torch.testing.assert_close(model.embed(TEXTS), hub.latents)
    natpn.attach("org/model")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    torch.testing.assert_close(natpn.attach("org/model").embed(TEXTS), hub.latents)


def test_offline_a_language_model_needs_no_pooling_unless_it_was_saved_bare(hub, monkeypatch):
    text_model("Bert", "ForMaskedLM").save_pretrained(plain := hub.folder("org/plain"))
    tokenizer().save_pretrained(plain)
    (hub.folder("org/model") / "config.json").write_bytes((plain / "config.json").read_bytes())
    for name in ("org/plain", "org/model"):
        transformers.AutoModel.from_pretrained(name)
        transformers.AutoTokenizer.from_pretrained(name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match="Could not ask the Hub.*own pooling"):
        model = natpn.attach("org/plain")
    torch.testing.assert_close(model.embed(TEXTS), natpn.attach(plain).embed(TEXTS))
    with pytest.raises(OSError, match='pooling="mean"'):
        natpn.attach("org/model")


def test_a_private_model_that_the_caller_loaded_needs_its_token(hub):
    hub.token = "made-up"
    backbone = transformers.AutoModel.from_pretrained("org/model", token=hub.token)
    with pytest.raises(OSError, match="pass token="):
        natpn.attach(backbone, processor=tokenizer())
    torch.testing.assert_close(natpn.attach(backbone, token=hub.token).embed(TEXTS), hub.latents)


def test_offline_a_pooling_that_is_known_of_is_never_dropped(hub, monkeypatch):
    backbone = transformers.AutoModel.from_pretrained("org/model")
    transformers.AutoTokenizer.from_pretrained("org/model")
    huggingface_hub.hf_hub_download("org/model", "modules.json")
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        for given in ("org/model", backbone):
            with (
                pytest.warns(UserWarning, match="not used"),
                pytest.raises(OSError, match="Could not ask the Hub"),
            ):
                natpn.attach(given)
    huggingface_hub.hf_hub_download("org/model", "1_Pooling/config.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for given in ("org/model", backbone):
        with pytest.warns(UserWarning, match="Could not ask the Hub"):
            torch.testing.assert_close(natpn.attach(given).embed(TEXTS), hub.latents)


@pytest.mark.parametrize("options", [{"revision": "v1"}, {"subfolder": "inner"}])
def test_a_revision_or_subfolder_brings_its_own_files(options, hub, tmp_path):
    revision = options.get("revision", "main")
    truth = publish(hub.folder("org/model", revision) / options.get("subfolder", ""), "max")
    natpn.attach("org/model")
    for model in (
        natpn.attach("org/model", **options),
        natpn.attach(transformers.AutoModel.from_pretrained("org/model", **options)),
    ):
        model.fit(TEXTS, LABELS, **QUIET).save_pretrained(head := tmp_path / "head")
        saved = json.loads((head / "natpn_config.json").read_text())["backbone"]
        assert (saved["revision"], saved["weights"]) == (COMMITS[revision], None)
        torch.testing.assert_close(natpn.load(head).embed(TEXTS), truth)


def test_a_timm_model_at_a_revision(hub, tmp_path):
    backbone, (images, labels) = vision_model(), pictures(12)
    timm.models._hub.save_for_hf(backbone, hub.folder("org/eye", "v1"), safe_serialization=True)
    model = natpn.attach("org/eye", revision="v1").fit(images, labels, **QUIET)
    model.save_pretrained(head := tmp_path / "head")
    assert not list(head.glob("backbone-*"))
    torch.testing.assert_close(natpn.load(head).embed(images), natpn.attach(backbone).embed(images))


def test_a_private_head_is_pushed_and_loaded_with_a_token(hub, tmp_path, monkeypatch):
    hub.token = "made-up"
    for hub.refusal, cause in (("GatedRepo", "is gated"), ("RepoNotFound", "pass token=")):
        with pytest.raises(OSError, match=cause):
            natpn.attach("org/model")
    model = natpn.attach("org/model", token=hub.token)
    for rows in (30, 45):
        model.fit(TEXTS[:rows], LABELS[:rows], **QUIET)
        model.push_to_hub("org/head", private=True, token=hub.token)
    pushed = hub.folder("org/head")
    assert len(list(pushed.glob("head-*"))) == 1
    assert huggingface_hub.ModelCard.load(pushed / "README.md").data.base_model == "org/model"
    assert not any(b"made-up" in x.read_bytes() for x in pushed.rglob("*") if x.is_file())
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    assert_same(natpn.load("org/head", token=hub.token).predict(TEXTS), model.predict(TEXTS))
    model.save_pretrained(hub.folder("org/head", "v1") / "inner")
    pinned = natpn.load("org/head", revision="v1", subfolder="inner", token=hub.token)
    assert_same(pinned.predict(TEXTS), model.predict(TEXTS))
