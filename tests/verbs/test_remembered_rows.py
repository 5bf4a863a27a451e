"""Which rows `update` replaces and `forget` reaches, where inputs repeat and types are mixed."""

import re
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as draw
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from samples import QUIET, blobs

import natpn_head as natpn
from natpn_head import NatPNHead
from natpn_head.data.ids import unpacked

FORMAT_2 = Path(__file__).parents[1] / "fixtures" / "format-2"
X, Y = blobs(60, 4)


def said_by(verb, *arguments, **options):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        verb(*arguments, **options)
    return " ".join(str(warning.message) for warning in said)


def holds(head, features, folder):
    head.save_pretrained(folder)
    return any(features.numpy().tobytes() in file.read_bytes() for file in folder.iterdir())


@pytest.mark.parametrize("named_by", ["ids", "index", "nothing"])
def test_new_rows_of_inputs_that_repeat_are_all_added(named_by):
    random = np.random.default_rng(0)
    x = random.integers(0, 2, (430, 3)).astype("f4")
    y, names = x.sum(1) + random.normal(size=430), [f"r{row}" for row in range(430)]
    x = pd.DataFrame(x, index=names) if named_by == "index" else x
    ids = [names[:400], names[400:]] if named_by == "ids" else [None, None]
    head = NatPNHead("regression").fit(x[:400], y[:400], ids=ids[0], **QUIET)
    assert "replaced" not in said_by(head.update, x[400:], y[400:], ids=ids[1], **QUIET)
    assert len(head.audit()) == 430


def test_all_rows_given_again_replace_themselves_and_update_says_how_many():
    x, y = X.repeat(2, 1), Y.repeat(2)
    head = NatPNHead().fit(x, y, **QUIET)
    assert "replaced 120 remembered rows" in said_by(head.update, x, (y + 1) % 3, **QUIET)
    assert {row.id: row.label for row in head.audit()} == dict(enumerate(((y + 1) % 3).tolist()))


def test_a_label_that_contradicts_rows_which_stay_is_reported():
    head = NatPNHead().fit(X.repeat(2, 1), Y.repeat(2), **QUIET)
    assert "1 of these inputs under another label" in said_by(head.update, X[:1], [2], **QUIET)
    assert len(head.audit()) == 121


@pytest.mark.parametrize("group", [2, 2.0, "2", "2.0", np.int8(2), np.float32(2), torch.tensor(2)])
def test_a_released_heads_group_is_found_however_it_was_typed(group):
    assert len(natpn.load(FORMAT_2 / "groups").forget(groups=[group]).audit()) == 90


def test_texts_that_only_look_like_the_same_number_are_two_groups():
    head = NatPNHead().fit(X, Y, groups=["007", "7", *range(10, 68)], **QUIET)
    assert {row.id for row in head.forget(groups=7).audit()} == set(range(60)) - {1}


@pytest.mark.parametrize("by", [{"ids": 0}, {"groups": "ann"}])
@pytest.mark.parametrize("was_a_row", [True, False])
def test_forget_reaches_a_known_stray(by, was_a_row, tmp_path):
    start = 0 if was_a_row else 1
    groups, ids = ["ann", *range(59)][start:], range(start, 60)
    head = NatPNHead().fit(X[start:], Y[start:], ids=ids, groups=groups, **QUIET)
    names = {} if was_a_row else {"ids": [0], "groups": ["ann"]}
    said = said_by(head.update, [], [], unfamiliar=X[:1], **names, **QUIET)
    assert ("moved 1 remembered row" in said) == was_a_row
    assert holds(head, X[0], tmp_path)
    assert not holds(natpn.load(tmp_path).forget(**by), X[0], tmp_path)


def test_forget_says_when_a_released_heads_strays_have_lost_their_ids():
    with pytest.warns(UserWarning, match="2 known strays were training rows"):
        natpn.load(FORMAT_2 / "moved-to-strays").forget(groups=0)


class Row(NamedTuple):
    input: int
    label: int
    group: int | None


POOL = 5 * torch.randn(5, 4, generator=torch.Generator().manual_seed(1))
typed = draw.sampled_from([int, float, str, np.int64])
new_rows = draw.lists(
    draw.builds(Row, draw.integers(0, 4), draw.integers(0, 2), draw.integers(0, 2)),
    min_size=1,
    max_size=4,
)


class Remembering(RuleBasedStateMachine):
    """Keeps its own account of the rows and strays, drawn from five inputs that often repeat."""

    def __init__(self):
        super().__init__()
        self.head = NatPNHead().fit(X[:18], Y[:18], ids=range(100, 118), **QUIET)
        self.rows, self.moved, self.strays, self.next_id = {}, {}, set(), 118

    def update(self, rows, ids, given_ids, as_group):
        groups = as_group and [as_group(row.group) for row in rows]
        inputs, labels = POOL[[row.input for row in rows]], [row.label for row in rows]
        said = said_by(self.head.update, inputs, labels, ids=given_ids, groups=groups, **QUIET)
        reported = re.search(r"replaced (\d+)", said)
        assert (int(reported[1]) if reported else 0) == len(self.rows.keys() & ids)
        for name, row in zip(ids, rows, strict=True):
            inherited = self.rows[name].group if name in self.rows else None
            self.rows[name] = row if as_group else row._replace(group=inherited)
        self.strays -= {row.input for row in rows}
        self.drop_strays(ids)
        self.next_id += len(rows)

    def drop_strays(self, ids):
        lost = {self.moved.pop(name).input for name in ids if name in self.moved}
        self.strays -= lost - {row.input for row in self.moved.values()}
        self.moved = {name: row for name, row in self.moved.items() if row.input in self.strays}

    @rule(rows=new_rows, ids=draw.permutations(range(8)), as_id=typed, as_group=draw.none() | typed)
    def update_with_ids(self, rows, ids, as_id, as_group):
        ids = ids[: len(rows)]
        self.update(rows, ids, list(map(as_id, ids)), as_group)

    @rule(rows=new_rows, as_group=draw.none() | typed)
    def update_without_ids(self, rows, as_group):
        kinds = [(row.input, row.group if as_group else None) for row in rows]
        ids, free = list(range(self.next_id, self.next_id + len(rows))), dict(self.rows)
        order = [int(name) for name in unpacked(self.head._head.memory.kept.table.ids)]
        for (own, group), count in Counter(kinds).items():
            same = [name for name in order if name in free and free[name].input == own]
            same = [name for name in same if group is None or free[name].group in (None, group)]
            places = [place for place, kind in enumerate(kinds) if kind == (own, group)]
            for place, name in zip(places, same * (len(same) <= count), strict=False):
                ids[place] = name
                del free[name]
        self.update(rows, ids, None, as_group)

    @rule(own=draw.integers(0, 4))
    def refuse(self, own):
        self.head.update([], [], unfamiliar=POOL[[own]], **QUIET)
        self.strays.add(own)
        for name in [name for name, row in self.rows.items() if row.input == own]:
            self.moved[name] = self.rows.pop(name)

    @rule(value=draw.integers(0, 7), by=draw.sampled_from(["ids", "groups"]), as_value=typed)
    def forget(self, value, by, as_value):
        known = self.rows | self.moved
        gone = [x for x, row in known.items() if value == (x if by == "ids" else row.group)]
        if not gone:
            with pytest.raises(ValueError, match="No remembered row"):
                self.head.forget(**{by: [as_value(value)]})
            return
        self.head.forget(**{by: [as_value(value)]})
        self.rows = {name: row for name, row in self.rows.items() if name not in gone}
        self.drop_strays(gone)

    @invariant()
    def exactly_the_expected_rows_are_remembered(self):
        kept = self.head._head.memory.kept
        columns = (
            unpacked(kept.table.ids),
            kept.table.latent.tolist(),
            kept.table.targets.tolist(),
        )
        found = sorted((int(name), x, y) for name, x, y in zip(*columns, strict=True))
        first = [(100 + row, X[row].tolist(), int(Y[row])) for row in range(18)]
        later = [(name, POOL[row.input].tolist(), row.label) for name, row in self.rows.items()]
        assert found == sorted(first + later)
        strays = [] if kept.strays is None else kept.strays.latent.tolist()
        assert sorted(strays) == sorted(POOL[sorted(self.strays)].tolist())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_any_sequence_of_updates_leaves_exactly_the_expected_rows():
    run_state_machine_as_test(
        Remembering, settings=settings(max_examples=15, stateful_step_count=14)
    )
