"""Every public name says what it does and what it takes, and has an example that runs."""

import doctest
import inspect
from functools import cached_property

import numpy as np
import pytest
import torch
from samples import text_model, tokenizer, vision_model
from test_public_api import public_things

import natpn_head as natpn

# Shown together in the example of their class.
IN_THEIR_CLASS = ("Adapter.",)
DOCUMENTED = {
    id(thing): (path, thing.fget if isinstance(thing, property) else getattr(thing, "func", thing))
    for path, thing in public_things()
    if isinstance(thing, property | cached_property) or callable(thing)
    if not path.startswith(IN_THEIR_CLASS)
}


class Examples(dict):
    """What the examples take for granted, made when it is first used. docs/api.md lists it."""

    def __missing__(self, name):
        def features(seed):
            noise = torch.randn(100, 4, generator=torch.Generator().manual_seed(seed))
            return noise + torch.tensor([[-3.0], [3.0]] * 50)

        def of_pictures(task, masks):
            pictures = np.random.default_rng(0).integers(0, 256, (20, 40, 60, 3), np.uint8)
            return natpn.attach(vision_model(), task).fit(pictures, masks).predict(pictures[0])

        layers = (torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 8))
        self[name] = {
            "features": lambda: features(0),
            "fresh_features": lambda: features(1),
            "labels": lambda: ["low", "high"] * 50,
            "backbone": lambda: torch.nn.Sequential(*layers),
            "head": lambda: natpn.NatPNHead().fit(self["features"], self["labels"]),
            "model": lambda: natpn.attach(self["backbone"]).fit(self["features"], self["labels"]),
            "text_model": lambda: natpn.attach(text_model(), processor=tokenizer()),
            "inspected": lambda: of_pictures("anomaly", None),
            "segmented": lambda: of_pictures("classification", [np.tri(40, 60, -9, int)] * 20),
            "p": lambda: self["head"].predict([[3, 3, 3, 3], [30, -30, 30, -30]]),
        }[name]()
        return self[name]


@pytest.mark.parametrize(
    ("path", "thing"), DOCUMENTED.values(), ids=[p for p, _ in DOCUMENTED.values()]
)
def test_the_docstring(path, thing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(thing)
    if not inspect.isclass(thing):
        for name, parameter in inspect.signature(thing).parameters.items():
            is_passed_on = path.endswith("forward") and parameter.kind == parameter.KEYWORD_ONLY
            assert name == "self" or is_passed_on or name in text.partition("Args:")[2]
    test = doctest.DocTestParser().get_doctest(text, {}, path, None, None)
    test.globs = Examples(natpn=natpn, torch=torch, __name__="example")
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(test)
    assert attempted
    assert not failed
