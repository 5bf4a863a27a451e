"""A kept tagger on raw text, against transformers' own pipeline."""

import re

import pytest
import tokenizers
import torch
import transformers
from samples import QUIET, text_model
from tokenizers import models, pre_tokenizers

import natpn_head as natpn

pytestmark = pytest.mark.filterwarnings("ignore:Only", "error:A text gets one tag")
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
NAMES = {"Ada": "B-PER", "King": "I-PER", "Rome": "B-LOC", "Oslo": "B-LOC", "北": "B-LOC"}
NAMES |= {"京": "I-LOC"}
OTHERS = ["we", "met", "in", "anti", "l", "s", "我", "在", *"()\"'“”-,./"]
KINDS = ["wordpiece", "sentencepiece", "bytes"]


def tokenizer_of(kind):
    words = ["[PAD]", "[UNK]", *NAMES, *OTHERS]
    if kind == "wordpiece":
        model = models.WordPiece({word: i for i, word in enumerate(words)}, unk_token="[UNK]")
        backend = tokenizers.Tokenizer(model)
        backend.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=False)
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif kind == "sentencepiece":
        words += ["▁", *(f"▁{word}" for word in words[2:] if word.isascii())]
        backend = tokenizers.Tokenizer(models.Unigram([(word, -1.0) for word in words], 1))
        backend.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex(r"\s+"), " ")
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
        spelled = [splitter.pre_tokenize_str(gap + x)[0][0] for x in words[2:] for gap in ("", " ")]
        vocabulary = {word: i for i, word in enumerate([*words[:2], *spelled, "Ġ", "Ċ"])}
        backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
        backend.pre_tokenizer = splitter
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]"
    )


def tagger(kind, tag_names=TAGS, **options):
    """A kept tagger whose weights give each of `NAMES` its tag, and the same as a pipeline."""
    tokenizer = tokenizer_of(kind)
    backbone = text_model(
        "Bert",
        "ForTokenClassification",
        vocab_size=len(tokenizer),
        num_labels=len(TAGS),
        id2label=dict(enumerate(tag_names)),
    )
    with torch.no_grad():
        backbone.classifier.weight.copy_(torch.eye(len(TAGS), 32))
        for token, index in tokenizer.get_vocab().items():
            tag = TAGS.index(NAMES.get(token.lstrip("▁Ġ"), "O"))
            backbone.bert.embeddings.word_embeddings.weight[index, tag] = 1
    model = natpn.attach(backbone, processor=tokenizer, keep_classifier=True, **options)
    known = [word for word in [*NAMES, *OTHERS] if word.isascii()][:6]
    model.fit([f"we met {name} in {place}" for name in known for place in known], **QUIET)
    return model, transformers.pipeline("ner", backbone, tokenizer=tokenizer, device="cpu")


def first_entity_tags(pipeline, text):
    found = pipeline(text)
    return [
        next((x["entity"] for x in found if word.start() < x["end"] <= word.end()), "O")
        for word in re.finditer(r"\S+", text)
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_an_entity_that_touches_punctuation_keeps_its_tag(kind):
    model, pipeline = tagger(kind)
    texts = ["we met (Ada King) in Rome.", '"Ada" met “Oslo”,', "Ada King's", "we  met\n\n(Ada \n"]
    found = model.predict(texts).value
    assert found == [first_entity_tags(pipeline, text) for text in texts]
    assert found[0] == ["O", "O", "B-PER", "I-PER", "O", "B-LOC"]


def test_texts_and_lists_of_words_share_a_batch():
    found = tagger("wordpiece")[0].predict([["(", "Ada"], "(Ada \x00 Rome", "", ["Oslo"]]).value
    assert found == [["O", "B-PER"], ["B-PER", "B-PER", "B-LOC"], [], ["B-LOC"]]


def test_long_texts_and_prompts_keep_words_and_tags_in_line():
    text, tags = "we met (Ada King) " * 400, ["O", "O", "B-PER", "I-PER"] * 400
    model, _ = tagger("wordpiece", prompt="Rome, ", long_texts="chunk")
    assert model.predict([text, "(Oslo"]).value == [tags, ["B-LOC"]]
    with pytest.warns(UserWarning, match="truncated"):
        assert tagger("wordpiece", max_length=12)[0].predict(text).value == [tags[:8]]


@pytest.mark.parametrize("kind", KINDS)
def test_an_entity_after_a_prefix_keeps_its_tag(kind):
    model, pipeline = tagger(kind)
    text = "anti-Ada l'Oslo"
    assert model.predict(text).value == [first_entity_tags(pipeline, text)]
    assert model.predict(text).value == [["B-PER", "B-LOC"]]


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("parts", [["Rome", "/", "Oslo"], ["Rome", ",", "Ada"], [*"我在北京"]])
def test_tags_that_one_word_cannot_carry_are_warned_of(kind, parts):
    model, pipeline = tagger(kind)
    with pytest.warns(UserWarning, match="list of the parts"):
        assert model.predict("".join(parts)).value == [["B-LOC"]]
    if kind == "wordpiece":
        own = pipeline("".join(parts), ignore_labels=[])
        assert model.predict([parts]).value == [[token["entity"] for token in own]]


def test_a_tagger_without_entities_reads_a_word_at_its_letters():
    model, _ = tagger("wordpiece", ["other", "first", "last", "town", "rest"])
    assert model.predict("(Ada King),").value == [["first", "last"]]
    with pytest.warns(UserWarning, match="list of the parts"):
        assert model.predict("anti-Ada").value == [["other"]]
