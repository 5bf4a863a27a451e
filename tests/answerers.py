"""Small real models of each kind of answer, with random weights, and inputs for them."""

import functools
import json
import string
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from samples import pictures, sentences, text_model, tokenizer

import natpn_head as natpn

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
TEMPLATE = "{% for m in messages %}{{ m.content }} [SEP] {% endfor %}[CLS]"
# Weights this large make the answers depend on the inputs.
LOUD = {"initializer_range": 0.5}
BLOCKS = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "init_std": 0.5}
BLOCKS |= {f"{x}coder_{what}": 2 for x in ("en", "de") for what in ("layers", "attention_heads")}
MARKS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}


def words():
    found = tokenizer()
    found.chat_template = TEMPLATE
    found.add_special_tokens({"bos_token": "[CLS]"})
    found.backend_tokenizer.decoder = tokenizers.decoders.WordPiece()
    found.model_input_names = ["input_ids", "attention_mask"]
    return found


def gpt2(**options):
    return text_model("GPT2", "LMHeadModel", vocab_size=37, **LOUD | options), words()


def llama(**options):
    return text_model("Llama", "ForCausalLM", vocab_size=37, **LOUD | options), words()


def t5(**options):
    options |= {"vocab_size": 37, "initializer_factor": 3.0, "num_decoder_layers": 2}
    found = words()
    ending = {"single": "$A [SEP]", "special_tokens": [("[SEP]", 2)]}
    found.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(**ending)
    return text_model("T5", "ForConditionalGeneration", **options), found


def spans(**options):
    return text_model("Bert", "ForQuestionAnswering", num_labels=2, **LOUD | options), words()


def entities(**options):
    options |= {"num_labels": len(TAGS), "id2label": dict(enumerate(TAGS))}
    model = text_model("Bert", "ForTokenClassification", **LOUD | options)
    # No tag may win nearly everywhere.
    model.classifier.bias.data -= model(torch.arange(36).view(4, 9)).logits.mean((0, 1)).detach()
    return model, words()


def whisper(**options):
    sizes = {"vocab_size": 37, "max_source_positions": 50, "max_target_positions": 32}
    config = transformers.WhisperConfig(
        begin_suppress_tokens=None, **sizes, **MARKS, **BLOCKS | options
    )
    processor = transformers.WhisperProcessor(
        transformers.WhisperFeatureExtractor(chunk_length=1), words()
    )
    return transformers.WhisperForConditionalGeneration(config).eval(), processor


def ctc(**options):
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase[:4]]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "vocab.json")
        path.write_text(json.dumps({x: place for place, x in enumerate(letters)}))
        spelling = transformers.Wav2Vec2CTCTokenizer(path)
    front = {"conv_dim": (8, 8), "conv_kernel": (20, 10), "conv_stride": (20, 10)}
    front |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(vocab_size=len(letters), **VIT, **front, **LOUD | options)
    model = transformers.Wav2Vec2ForCTC(config).eval()
    model.lm_head.bias.data[1:4] = -100
    return model, transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), spelling)


def trocr(**options):
    sizes = {"d_model": 16, "decoder_layers": 2, "decoder_attention_heads": 2, "init_std": 0.5}
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(image_size=32, **VIT, **LOUD),
        transformers.TrOCRConfig(vocab_size=37, decoder_ffn_dim=16, **sizes, **MARKS),
        **MARKS,
        **options,
    )
    resizer = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    processor = transformers.TrOCRProcessor(resizer, words())
    return transformers.VisionEncoderDecoderModel(config).eval(), processor


def detr(**options):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1]}
    config = transformers.DetrConfig(
        backbone_config=transformers.ResNetConfig(out_features=["stage2"], **sizes),
        num_queries=6,
        id2label={0: "cat", 1: "dog"},
        **BLOCKS,
        **options,
    )
    resizer = transformers.DetrImageProcessor(size={"shortest_edge": 32, "longest_edge": 64})
    model = transformers.DetrForObjectDetection(config).eval()
    model.bbox_predictor.layers[-1].weight.data /= 30  # or the boxes have no area
    return model, resizer


def yolos(**options):
    sizes = {"image_size": [32, 64], "num_detection_tokens": 6, "id2label": {0: "cat", 1: "dog"}}
    model = transformers.YolosForObjectDetection(
        transformers.YolosConfig(**sizes, **VIT, **LOUD | options)
    )
    return model.eval(), transformers.YolosImageProcessor(
        size={"shortest_edge": 32, "longest_edge": 64}
    )


def texts(rows, seed):
    return sentences(rows, seed=seed)[0]


def questions(rows, seed):
    each = zip(texts(rows, seed), texts(rows, seed + 100), strict=True)
    return [{"question": " ".join(x.split()[:3]), "context": context} for x, context in each]


def sounds(rows, seed):
    random = np.random.default_rng(seed)
    waves = (np.arange(random.choice([3200, 4800])) * random.uniform(0.1, 1) for _ in range(rows))
    return [(0.3 * np.sin(x) + random.normal(0, 0.05, len(x))).astype(np.float32) for x in waves]


def photographs(rows, seed):
    return [x.crop((0, 0, 32, 32 - 8 * (i % 2))) for i, x in enumerate(pictures(rows, seed)[0])]


SHORT, FAINT = {"max_new_tokens": 5}, {"threshold": 0.3}
# For each name: the model with its processor, its inputs, and its decoding settings.
ANSWERERS = {
    "gpt2": (gpt2, texts, SHORT),
    "llama": (llama, texts, SHORT),
    "t5": (t5, texts, SHORT),
    "spans": (spans, questions, {}),
    "entities": (entities, texts, {}),
    "whisper": (whisper, sounds, SHORT),
    "ctc": (ctc, sounds, {}),
    "trocr": (trocr, photographs, SHORT),
    "detr": (detr, photographs, FAINT),
    "yolos": (yolos, photographs, FAINT),
}


def made(name, **options):
    torch.manual_seed(0)
    return ANSWERERS[name][0](**options)


def inputs_of(name, rows=8, seed=0):
    return ANSWERERS[name][1](rows, seed)


def attached(name, generation=None, judge=None, **options):
    backbone, processor = made(name, **options)
    generation = ANSWERERS[name][2] | (generation or {})
    return natpn.attach(
        backbone, "answers", processor=processor, generation=generation, judge=judge
    )


@functools.cache
def unjudged(name):
    """A shared model that was fitted without references."""
    return attached(name).fit(inputs_of(name, 30, 9), progress=False)


def references_for(name, inputs, right):
    """References under which the model's answers are right where `right` is true, and else wrong."""
    found = []
    for value, is_right in zip(unjudged(name).predict(inputs).value, right, strict=True):
        if value == "" and name in ("gpt2", "llama", "t5"):
            found.append(bool(is_right))
        elif isinstance(value, str):
            found.append(value if is_right else "nothing")
        elif name == "entities":
            found.append(value if is_right else [*value[1:], (0, 1, "PER")])
        else:
            found.append(value if is_right else [*value[1:], {"label": "cat", "box": [0] * 4}])
    return found
