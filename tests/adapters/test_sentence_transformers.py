"""`embed` is the model's own `encode`, but for a last normalisation."""

import json
import sys

import pytest
import torch
import transformers
from samples import QUIET, assert_same, sentences, text_model, tokenizer
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import natpn_head as natpn
from natpn_head.adapter import adapters

pytestmark = pytest.mark.filterwarnings("ignore:Only", "ignore:.*truncated")
TEXTS = ["Tea", "goal ball race", " cash tax " * 8, "moon " * 60, ""]
PROMPT = {"prompts": {"query": "salt soup "}, "default_prompt_name": "query"}
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    text_model().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def saved(base, folder, *later, transformer=None, **options):
    first = modules.Transformer(base, **transformer or {})
    model = SentenceTransformer(modules=[first, *later], device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return folder


def assert_embeds_alike(folder, prompt=None):
    theirs = SentenceTransformer(str(folder), device="cpu")
    truth = theirs.encode(TEXTS, prompt=prompt, convert_to_tensor=True)
    for backbone in (folder, theirs):
        found = natpn.attach(backbone, prompt=prompt).embed(TEXTS)
        if isinstance(theirs[-1], modules.Normalize):
            found = torch.nn.functional.normalize(found)
        torch.testing.assert_close(found, truth, atol=1e-5, rtol=0)


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("prompt", [None, "", "win "])
def test_each_pooling_and_prompt(include_prompt, prompt, base, tmp_path):
    pooling = modules.Pooling(32, MODES, include_prompt=include_prompt)
    assert_embeds_alike(saved(base, tmp_path, pooling, **PROMPT), prompt)


CASES = {
    "normalised": lambda: ([modules.Pooling(32), modules.Normalize()], {}),
    "narrowed": lambda: ([modules.Pooling(32)], {"truncate_dim": 8}),
    "dense": lambda: (
        [
            modules.Pooling(32, include_prompt=False),
            *(modules.Normalize(), modules.Dense(32, 12), modules.Dropout(), modules.LayerNorm(12)),
        ],
        PROMPT,
    ),
    "weighted layers": lambda: (
        [modules.WeightedLayerPooling(32, 2, 1), modules.Pooling(32, "cls")],
        {"transformer": {"config_kwargs": {"output_hidden_states": True}}},
    ),
    "processing": lambda: (
        [modules.Pooling(32)],
        {"transformer": {"processing_kwargs": {"text": {"max_length": 6}}}},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_later_modules_are_followed_and_saved(case, base, tmp_path):
    later, options = CASES[case]()
    folder = saved(base, tmp_path / "model", *later, **options)
    assert_embeds_alike(folder)
    theirs = SentenceTransformer(str(folder), device="cpu")
    model = natpn.attach(theirs).fit(*sentences(45), **QUIET)
    model.save_pretrained(tmp_path / "head")
    for backbone in (None, theirs):
        assert_same(natpn.load(tmp_path / "head", backbone).predict(TEXTS), model.predict(TEXTS))


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("sentence_bert_config.json", {"max_seq_length": 30}),
        ("sentence_roberta_config.json", {"max_seq_length": 5, "do_lower_case": True}),
    ],
)
def test_folders_of_older_releases(file, settings, base, tmp_path):
    saved(base, tmp_path, modules.Pooling(32), transformer={"max_seq_length": 8})
    (tmp_path / "sentence_bert_config.json").unlink()
    (tmp_path / file).write_text(json.dumps(settings))
    (inner := tmp_path / "0_Transformer").mkdir()
    for path in list(tmp_path.glob("*.*")):
        if path.name not in ("modules.json", "config_sentence_transformers.json"):
            path.rename(inner / path.name)
    first, pooling = json.loads((tmp_path / "modules.json").read_text())
    (tmp_path / "modules.json").write_text(json.dumps([first | {"path": inner.name}, pooling]))
    assert_embeds_alike(tmp_path)


def test_without_the_extra_later_modules_are_left_out(base, tmp_path, monkeypatch):
    plain = saved(base, tmp_path / "plain", modules.Pooling(32), modules.Normalize(), **PROMPT)
    dense = saved(base, tmp_path / "dense", modules.Pooling(32), modules.Dense(32, 8))
    natpn.attach(dense).fit(*sentences(45), **QUIET).save_pretrained(tmp_path / "head")
    for name in ("sentence_transformers", "sentence_transformers.util"):
        monkeypatch.setitem(sys.modules, name, None)
    assert natpn.attach(plain).embed(TEXTS).shape == (5, 32)
    with pytest.warns(UserWarning, match=r"\[sentence-transformers\]"):
        found = natpn.attach(dense).embed(TEXTS)
    torch.testing.assert_close(found, natpn.attach(base).embed(TEXTS))
    with pytest.raises(ImportError, match=r"\[sentence-transformers\]"):
        natpn.load(tmp_path / "head")


def test_a_prompt_is_saved_with_the_head(base, tmp_path):
    natpn.attach(base, prompt="win ").fit(*sentences(45), **QUIET).save_pretrained(tmp_path)
    truth = natpn.attach(base).embed([f"win {text}" for text in TEXTS])
    torch.testing.assert_close(natpn.load(tmp_path).embed(TEXTS), truth)


def test_a_head_keeps_its_latent_when_the_folder_gains_settings(base, tmp_path):
    folder = saved(base, tmp_path / "model", modules.Pooling(32))
    model = natpn.attach(folder).fit(*sentences(45), **QUIET)
    model.save_pretrained(tmp_path / "head")
    saved(base, folder, modules.Pooling(32, "max"), modules.Dense(32, 8), **PROMPT)
    for backbone in (None, folder):
        loaded = natpn.load(tmp_path / "head", backbone)
        torch.testing.assert_close(loaded.embed(TEXTS), model.embed(TEXTS))


@pytest.mark.skipif("sentence_encoder" not in dict(adapters()), reason="install the package again")
def test_a_model_without_a_transformer(tmp_path):
    static = modules.StaticEmbedding(tokenizer().backend_tokenizer, embedding_dim=16)
    SentenceTransformer(modules=[static], device="cpu", **PROMPT).save(
        str(tmp_path / "model"), create_model_card=False
    )
    assert_embeds_alike(tmp_path / "model")
    model = natpn.attach(tmp_path / "model").fit(*sentences(45), **QUIET)
    model.save_pretrained(tmp_path / "head")
    assert_same(natpn.load(tmp_path / "head").predict(TEXTS), model.predict(TEXTS))


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("TEA [SEP] Tea", {"do_lower_case": True}),
        ("ΦΩΣ", {"do_lower_case": True}),
        (
            "tea φως " * 9,
            {"max_seq_length": 5, "processing_kwargs": {"text": {"truncation": False}}},
        ),
    ],
)
def test_casing_and_truncation_are_the_librarys(text, settings, tmp_path):
    words = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", "tea", "φως", "φωσ"]
    vocabulary = {word: index for index, word in enumerate(words)}
    text_model().save_pretrained(base := tmp_path / "base")
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(base)
    folder = saved(str(base), tmp_path / "model", modules.Pooling(32))
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    theirs = SentenceTransformer(str(folder), device="cpu")
    for backbone in (folder, theirs):
        found = natpn.attach(backbone).embed([text])
        torch.testing.assert_close(found, theirs.encode([text], convert_to_tensor=True))


def test_a_router_marks_the_texts_that_it_cuts(base):
    routes = [[modules.Transformer(base, max_seq_length=n), modules.Pooling(32)] for n in (20, 12)]
    router = SentenceTransformer(modules=[modules.Router.for_query_document(*routes)], device="cpu")
    model = natpn.attach(router).fit(*sentences(45), **QUIET)
    with pytest.warns(UserWarning, match="1 input was longer"):
        assert model.predict(["tea " * 10, "tea " * 11]).truncated.tolist() == [False, True]
