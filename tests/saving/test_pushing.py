"""`push_to_hub`, against one repository that is simulated in this process."""

import base64
import hashlib
import json

import huggingface_hub
import pytest
from huggingface_hub.utils import _http
from samples import QUIET, assert_same, blobs, sentences, text_model, tokenizer

import natpn_head as natpn

pytestmark = pytest.mark.filterwarnings("ignore:Only")
httpx = getattr(_http, "httpx2", None) or _http.httpx
NAME, (X, Y) = "team/router", blobs(60)


class Repository:
    """Answers the Hub's client from `files`. `meanwhile` is committed just before the next push."""

    def __init__(self):
        self.files, self.private, self.meanwhile, self.verbs = {}, True, {}, []

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()

    def __call__(self, request):
        path = request.url.path
        if path == "/api/repos/create":
            return httpx.Response(409, json={"url": f"https://huggingface.co/{NAME}"})
        verb, _, file = [*path.partition(NAME + "/")[2].split("/", 2), "", ""][:3]
        self.verbs.append(verb)
        if verb == "resolve":
            return self.download(file, request.method)
        if verb == "commit":
            return self.apply(*map(json.loads, request.read().splitlines()))
        answer = {"id": NAME, "sha": self.commit, "private": self.private}
        if verb == "tree":
            answer = [{"type": "file", "path": x, "size": 1, "oid": "0" * 40} for x in self.files]
        if verb == "preupload":
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [x | plain for x in json.loads(request.read())["files"]]}
        return httpx.Response(200, json=answer)

    def download(self, file, method):
        body = self.files[file]
        headers = {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": str(len(body))}
        headers["X-Repo-Commit"] = self.commit
        return httpx.Response(200, headers=headers, content=body * (method == "GET"))

    def apply(self, header, *changes):
        self.files |= self.meanwhile
        if header["value"].get("parentCommit", self.commit) != self.commit:
            return httpx.Response(412)
        for change in (x["value"] for x in changes):
            if "content" in change:
                self.files[change["path"]] = base64.b64decode(change["content"])
            else:
                del self.files[change["path"]]
        url = f"https://huggingface.co/{NAME}/commit/{self.commit}"
        return httpx.Response(200, json={"commitUrl": url, "commitOid": self.commit})


@pytest.fixture
def repository(tmp_path, monkeypatch):
    repository, constants = Repository(), huggingface_hub.constants
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    huggingface_hub.set_client_factory(
        lambda: httpx.Client(transport=httpx.MockTransport(repository))
    )
    yield repository
    huggingface_hub.set_client_factory(_http.default_client_factory)


def push(first_class=0, **options):
    head = natpn.NatPNHead().fit(X + first_class, Y + first_class, **QUIET)
    head.push_to_hub(NAME, token="made-up", **options)
    return head


def files_of(model, folder):
    model.save_pretrained(folder)
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def test_a_push_replaces_the_last_head_and_nothing_else(repository, tmp_path):
    model = natpn.attach(text_model(), processor=tokenizer()).fit(*sentences(30), **QUIET)
    saved = files_of(model, tmp_path / "texts")
    processor = next(name for name in saved if name.startswith("processor-")).partition("/")[0]
    theirs = {f"v1/{name}": contents for name, contents in saved.items()}
    theirs |= dict.fromkeys(
        ["run-202601011200/log", "head-0123456789ab.safetensors", f"{processor}/notes"], b"mine"
    )
    repository.files |= theirs
    model.push_to_hub(NAME, token="made-up")
    assert repository.files == theirs | saved
    head = push()
    assert repository.files == theirs | files_of(head, tmp_path / "features")


def test_a_card_is_renewed_until_someone_edits_it(repository):
    for first_class in (0, 3):
        push(first_class)
    assert b"[3, 4, 5]" in repository.files["README.md"]
    repository.files["README.md"] += b"\nLicence: ours.\n"
    edited = repository.files["README.md"]
    for first_class in (6, 9):
        head = push(first_class)
        assert repository.files["README.md"] == edited
    assert_same(natpn.load(NAME, token="made-up").predict(X), head.predict(X), 0)


def test_a_card_that_was_there_first_or_is_edited_during_the_push_stays(repository):
    repository.files["README.md"] = b"Ours."
    push()
    assert repository.files.pop("README.md") == b"Ours."
    repository.meanwhile = {"README.md": b"Just written."}
    with pytest.raises(OSError, match="412"):
        push(3)
    assert repository.files["README.md"] == b"Just written."


def test_a_public_repository_gets_a_head_only_if_that_is_asked_for(repository):
    repository.private = False
    for options in ({}, {"private": True}):
        with pytest.raises(ValueError, match=r"is a public repository.*private=False"):
            push(**options)
    assert not {"preupload", "commit"} & set(repository.verbs)
    push(private=False)
    assert "natpn_config.json" in repository.files
