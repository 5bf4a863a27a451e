"""No sequence of verbs leaves a head that is silently wrong."""

import copy
import tempfile

import pytest
import torch
from hypothesis import settings, strategies
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from samples import QUIET, accuracy, slow, weights_of
from torch import nn

import natpn_head as natpn

WIDTH = 6
some_classes = strategies.sets(strategies.integers(0, 3), min_size=1).map(sorted)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def rows_of(classes, seed, each=20):
    y = torch.tensor(classes).repeat_interleave(each)
    noise = torch.randn(len(y), WIDTH, generator=torch.Generator().manual_seed(seed))
    return noise + 12 * nn.functional.one_hot(y, WIDTH), y


class Verbs(RuleBasedStateMachine):
    """Keeps its own account of the classes and of whether guarantees may hold."""

    kind = "head"

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.seed, self.classes, self.promised = 0, [0, 1], False
        self.first = self.made(self.kind).fit(*self.fresh([0, 1]), **QUIET)
        self.other = self.made("head").fit(*self.fresh([0, 1]), **QUIET)
        self.top = (
            natpn.ensemble([self.first, self.other]) if self.kind == "ensemble" else self.first
        )

    def made(self, kind):
        config = natpn.HeadConfig(flow_layers=0)
        if kind == "head":
            return natpn.NatPNHead(config=config)
        return natpn.attach(nn.Sequential(nn.Linear(WIDTH, 12), nn.LeakyReLU(0.5)), config=config)

    def fresh(self, classes):
        self.seed += 1
        return rows_of(classes, self.seed)

    def attempt(self, verb, *arguments, on=None):
        """Whether the verb was carried out. If it was refused, nothing has changed."""
        records, guarantees = self.records(self.top), self.top.guarantees
        weights = weights_of(self.top)
        try:
            getattr(on or self.first, verb)(*arguments)
        except (ValueError, RuntimeError):
            assert (self.records(self.top), self.top.guarantees) == (records, guarantees)
            torch.testing.assert_close(weights_of(self.top), weights, rtol=0, atol=0)
            return False
        self.promised = verb == "calibrate"
        return True

    def learn(self, classes):
        self.classes = classes
        if self.kind == "ensemble":  # one class at a time, for the same order
            self.other.fit(*self.fresh(sorted(classes[:2])), **QUIET)
            for label in classes[2:]:
                self.other.update(*self.fresh([label]), **QUIET)
            if self.other.classes != classes:
                self.first.fit(*self.fresh(classes), **QUIET)
                self.classes = self.other.fit(*self.fresh(classes), **QUIET).classes

    def records(self, predictor):
        return predictor.predict(rows_of([0, 1, 2, 3], -1, each=2)[0]).to_records()

    @rule(classes=some_classes)
    def fit(self, classes):
        assert self.attempt("fit", *self.fresh(classes)) == (len(classes) > 1)
        if len(classes) > 1:
            self.learn(classes)

    @rule(classes=some_classes)
    def update(self, classes):
        if self.attempt("update", *self.fresh(classes)):
            self.learn(self.classes + [label for label in classes if label not in self.classes])

    @rule(label=strategies.integers(0, 3))
    def remove_labels(self, label):
        if self.attempt("remove_labels", [label]):
            self.learn([kept for kept in self.classes if kept != label])

    def ids_of(self, label):
        """None where `audit` is refused, as after training."""
        try:
            return [row.id for row in self.first.audit() if row.label == label]
        except RuntimeError:
            return None

    @rule(label=strategies.integers(0, 3), whole=strategies.booleans())
    def forget(self, label, whole):
        ids = (self.ids_of(label) or [-1])[: None if whole else 1]
        if self.attempt("forget", ids):
            assert not {*ids} & {*self.ids_of(label)}
            self.learn([kept for kept in self.classes if self.ids_of(kept)])

    @rule(place=strategies.integers(0, 1))
    def relabel_and_back(self, place):
        label, other = self.classes[place], self.classes[1 - place]
        row = (self.ids_of(label) or [-1])[0]
        if self.attempt("relabel", {row: other}):
            assert row in self.ids_of(other)
            assert self.attempt("relabel", {row: label})

    @rule(place=strategies.integers(0, 1))
    def merge_and_split(self, place):
        label, other = self.classes[place], self.classes[1 - place]
        ids = self.ids_of(label)
        if self.attempt("rename_labels", {label: other}):
            assert {*ids} < {*self.ids_of(other)}
            assert self.attempt("relabel", dict.fromkeys(ids, label))
            self.learn(self.first.classes)

    @rule(labelled=strategies.booleans())
    def calibrate(self, labelled):
        self.attempt("calibrate", *self.fresh(self.classes)[: 1 + labelled], on=self.top)

    @rule(labelled=strategies.booleans(), whole=strategies.booleans())
    def refresh(self, labelled, whole):
        # An ensemble follows the member with the most evidence, so there each must know all.
        classes = self.classes if whole or self.kind == "ensemble" else self.classes[:1]
        assert self.attempt("refresh", *self.fresh(classes)[: 1 + labelled])

    @rule()
    def unfreeze(self):
        if self.kind != "head":
            self.first.unfreeze()

    @rule()
    def optimizer_step(self):
        x, y = self.fresh(self.classes)
        indices = torch.tensor([self.classes.index(label) for label in y.tolist()])
        optimizer = torch.optim.Adam([p for p in self.first.parameters() if p.requires_grad], 1e-3)
        optimizer.zero_grad()
        self.first(x, labels=indices.roll(1)).loss.backward()
        before = weights_of(self.first)
        optimizer.step()
        self.promised &= all(map(torch.equal, before.values(), self.first.state_dict().values()))

    @rule(goes_on=strategies.booleans())
    def save_and_load(self, goes_on):
        backbone = None if self.kind == "head" else copy.deepcopy(self.first.backbone)
        with tempfile.TemporaryDirectory() as folder:
            self.top.save_pretrained(folder)
            loaded = natpn.load(folder, [backbone, None] if self.kind == "ensemble" else backbone)
        assert self.records(loaded) == self.records(self.top)
        assert loaded.guarantees == self.top.guarantees
        if goes_on:
            self.top = loaded
            self.first, self.other = getattr(loaded, "_members", (loaded, self.other))

    @invariant()
    def known_classes_are_right(self):
        assert self.top.classes == self.classes
        x, y = rows_of(self.classes, -2)
        assert accuracy(self.top.predict(x), y) > 0.9

    @invariant()
    def guarantees_stand_only_while_they_hold(self):
        assert (self.top.guarantees is not None) == self.promised


@pytest.mark.parametrize("kind", ["model", *slow("head", "ensemble")])
def test_any_sequence_of_verbs(kind):
    machine = type(kind, (Verbs,), {"kind": kind})
    run_state_machine_as_test(machine, settings=settings(max_examples=10, stateful_step_count=12))
