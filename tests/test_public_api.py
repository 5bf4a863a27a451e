"""Programs are written against these names. public_api.txt may gain lines and options, no more."""

import dataclasses
import inspect
from pathlib import Path

import typer
from torch import nn

import natpn_head as natpn
import natpn_head.ray
from natpn_head.calibration.drift import Drift, Estimate
from natpn_head.cli.app import app
from natpn_head.comparing import Ranking
from natpn_head.ensembles import Ensemble
from natpn_head.evaluation import Evaluation
from natpn_head.review.results import Audit, Discovery, Explanations, Selection
from natpn_head.sklearn import NatPNClassifier, NatPNRegressor

# Users get these from our functions, and never build them.
RETURNED = (natpn.NatPNModel, natpn.Prediction, Ensemble, Evaluation, Drift, Estimate)
RETURNED += (Explanations, Audit, Discovery, Selection, Ranking)
ESTIMATORS = (NatPNClassifier, NatPNRegressor)
# Of these, only what docs/code.md shows is promised.
EXTENSION_POINTS = {"Adapter": ["accepts", "encode", "read"], "Encoded": [], "Reading": []}


def described(name, function):
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(plain)}"


def members_of(kind):
    own = {
        name for base in kind.__mro__ if base.__module__.startswith("natpn") for name in vars(base)
    }
    own |= (
        {field.name for field in dataclasses.fields(kind)}
        if dataclasses.is_dataclass(kind)
        else set()
    )
    own -= {name for name in own if name.endswith("_request")}  # which scikit-learn adds
    return sorted(
        name
        for name in own
        if name[0] != "_" and (name == "forward" or not hasattr(nn.Module, name))
    )


def public_things():
    """(path, object) of each public name, and of each member of a public class."""
    for thing in [*(getattr(natpn, name) for name in natpn.__all__), *RETURNED[2:], *ESTIMATORS]:
        yield thing.__name__, thing
        if inspect.isclass(thing):
            for name in EXTENSION_POINTS.get(thing.__name__, members_of(thing)):
                yield f"{thing.__name__}.{name}", getattr(thing, name, None)
    for name in natpn_head.ray.__all__:
        yield f"ray.{name}", getattr(natpn_head.ray, name)


def public_api():
    for path, thing in public_things():
        yield described(path, thing) if callable(thing) and thing not in RETURNED else path
    for name, command in typer.main.get_command(app).commands.items():
        yield " ".join(["natpn", name, *(parameter.opts[0] for parameter in command.params)])


def test_the_public_names_and_signatures():
    assert list(public_api()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()
