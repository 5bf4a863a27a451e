"""`relabel`, `rename_labels` and `forget`: a new fit on the remembered rows, corrected."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from natpn_head.basics.notices import listed, warn
from natpn_head.data.ids import Id, among, checked_id, packed, unpacked
from natpn_head.density.latent_map import directions
from natpn_head.density.moments import Moments, group_means
from natpn_head.encoding.groups import keys_of_group
from natpn_head.fitting.gathering.naming import MAX_UNLABELLED
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.labels import ClassLabels, Label, as_rows
from natpn_head.labels.names import Naming
from natpn_head.layouts import WHOLE
from natpn_head.layouts.base import plain_locations
from natpn_head.state import FitState
from natpn_head.verbs.fit import grown
from natpn_head.verbs.scorers import OneScorer
from natpn_head.verbs.update import refit, remembered, renumbered


def relabel(scorer: OneScorer, changes: Any, order: list[Label] | None = None) -> FitState:
    """Changes the labels of remembered items: by their id, or by (id, location) within an input."""
    scorer.family.require_target("relabel")
    pairs, sample = _pairs(changes, "relabel", "{row_id: label}"), remembered(scorer, "relabel")
    if not pairs:
        return scorer.state
    places = _places_of([name for name, _ in pairs], sample)
    by_name = Naming(None, scorer.labels, learns=False)
    rows = list(map(by_name.label, as_rows([label for _, label in pairs])))
    known = grown(WHOLE, scorer.labels.in_order(order), rows)
    sample = renumbered(sample, scorer.labels, known)
    table, where = sample.table, (places,)
    targets = table.targets.index_put(where, known.encode(rows).to(table.targets.dtype))
    table = replace(table, targets=targets, labelled=table.labelled.index_fill(0, places, True))
    return refit(scorer, replace(sample, table=table), known)


def rename_labels(scorer: OneScorer, changes: Any) -> FitState:
    """Renames classes, and fits again only if that merges some."""
    scorer.family.require_target("rename_labels")
    known, pairs = scorer.labels, _pairs(changes, "rename_labels", "{old: new}")
    if not isinstance(known, ClassLabels):
        raise ValueError("These targets have no classes to rename. To change some, use relabel.")
    names, by_name = list(known.classes), Naming(None, known, learns=False)
    for old, new in pairs:
        names[known.index_of(by_name.label(old))] = as_rows([new])[0]
    known.check_names(names)
    if names == known.classes:
        return scorer.state
    renamed = known.renamed(names)
    if len(renamed.classes) == len(names):  # nothing to fit, so the guarantees stay
        scorer.check_weights()
        return scorer.state.replace(labels=renamed)
    if scorer.encoder.keeps_classifier:
        raise ValueError(
            "The classes of a kept classifier cannot be merged. Attach without keep_classifier, "
            "and fit the classes you want."
        )
    renamed.check_fittable(scorer.layout.one_class_advice)
    places = {name: place for place, name in enumerate(renamed.classes)}
    numbers = torch.tensor([places[name] for name in names])
    return refit(scorer, _merging(remembered(scorer, "rename_labels"), numbers), renamed)


def forget(scorer: OneScorer, ids: Any, groups: Any) -> FitState:
    """Drops the rows and strays with these ids or groups, and every trace of them, and fits again."""
    if ids is None and groups is None:
        raise ValueError("forget needs the rows to drop: pass ids, groups or both.")
    sample, state = remembered(scorer, "forget"), scorer.state
    wanted = [checked_id(row_id, "to forget") for row_id in _several(ids, "ids")]
    wanted_groups = _several(groups, "groups")
    if not wanted and not wanted_groups:
        return state
    _require_present(sample, wanted, wanted_groups)
    hashes = torch.tensor([key for x in wanted_groups for key in keys_of_group(x)]).long()
    table, seen = sample.table, sample.seen
    is_gone = among(table.row_ids(), wanted) | torch.isin(table.groups, hashes)
    if is_gone.all() and sample.names is None:
        raise ValueError("That would forget every row. Delete the head and its folder instead.")
    rest, gone = table.take(~is_gone), table.keys[is_gone]
    if (unlabelled := sample.unlabelled) is not None:
        is_wanted = among(unlabelled.ids, wanted) | torch.isin(unlabelled.groups, hashes)
        unlabelled = unlabelled.take(~is_wanted & ~torch.isin(unlabelled.keys, gone))
        unlabelled = replace(unlabelled, ids=packed(unpacked(unlabelled.ids)))
        sample = replace(sample, unlabelled=unlabelled or None)
    if (names := sample.stray_names) is not None:
        is_named = among(names.ids, wanted) | torch.isin(names.groups, hashes)
        sample, gone = sample.without_stray_names(is_named), torch.cat([gone, names.keys[is_named]])
    gone = gone[~torch.isin(gone, rest.keys)]
    if sample.strays is not None:
        named = gone[:0] if sample.stray_names is None else sample.stray_names.keys
        is_unnamed = ~torch.isin(sample.strays.keys, named)
        if nameless := int((is_unnamed & torch.isin(sample.strays.keys, seen)).sum()):
            warn(
                f"{nameless} known strays were training rows whose ids and groups are no longer "
                "known, so forget cannot reach them. Fit again if they must go."
            )
        sample = sample.with_only_strays(~(is_unnamed & torch.isin(sample.strays.keys, gone)))
    # Packed anew, as the padding would tell the length of a forgotten id.
    rest = replace(rest, ids=packed(unpacked(rest.row_ids())))
    sample = replace(sample, table=rest)
    sample = _without_spill(replace(sample, seen=sample.keys()))
    trained = state.memory.trained
    memory = replace(state.memory, trained=trained[~torch.isin(trained, gone)])
    new = refit(scorer.with_state(state.replace(memory=memory)), sample, scorer.labels)
    if state.is_tuned or len(trained):
        warn(
            "The backbone was trained, perhaps on these rows, and its weights cannot forget them. "
            "To be rid of every trace, fit again from the original backbone, without those rows."
        )
    return new


def _places_of(names: list[Any], sample: Sample) -> Tensor:
    """The remembered row of each id, or of each (id, location). Raises at any that has none."""
    table = sample.table
    if table.locations is not None and not all(isinstance(name, tuple) for name in names):
        raise ValueError(
            "These labels come per token or pixel, so name each as (id, location), as audit does. "
            "Or give the input to update again, with its corrected labels."
        )
    named = [x if isinstance(x, tuple) and len(x) == 2 else (x, None) for x in names]
    wanted = [(str(checked_id(row_id, "to relabel")), location) for row_id, location in named]
    if len(set(wanted)) < len(wanted):
        raise ValueError("An id is given twice. Give each row one label.")
    ids = map(str, unpacked(table.row_ids()))
    locations = plain_locations(table.locations, len(table))
    places = {name: place for place, name in enumerate(zip(ids, locations, strict=True))}
    if absent := [name for name, own in zip(names, wanted, strict=True) if own not in places]:
        raise ValueError(_no_such("id", absent, sample))
    return torch.tensor([places[own] for own in wanted])


def _pairs(changes: Any, verb: str, form: str) -> list[tuple[Any, Any]]:
    """The items of a dict or a Series. Raises at anything else."""
    if not isinstance(changes, Mapping) and getattr(changes, "ndim", 0) != 1:
        raise ValueError(f"{verb} takes a dict, {form}, and not a {type(changes).__name__}.")
    if not hasattr(changes, "items"):
        raise ValueError(f"{verb} takes a dict, {form}, and not an array.")
    return list(changes.items())


def _several(values: Any, name: str) -> list[Any]:
    if values is None:
        return []
    return as_rows(list(values) if isinstance(values, set | frozenset) else values, name)


def _no_such(kind: str, absent: list[Any], sample: Sample) -> str:
    fix = "It was never given, or its row has been replaced or forgotten."
    if sample.spill is not None:
        fix = "Only a sample of the rows is remembered; give such a row to update again."
    return f"No remembered row has the {kind} {listed(absent)}. {fix}"


def remembered_among(
    sample: Sample, ids: Sequence[Any], groups: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Those of these ids, and of these groups, that a row, a stray or an unlabelled input has."""
    present_ids = set(map(str, unpacked(sample.table.row_ids())))
    present_groups = set(sample.table.groups.tolist())
    for others in (x for x in (sample.stray_names, sample.unlabelled) if x is not None):
        present_ids |= set(map(str, unpacked(others.ids)))
        present_groups |= set(others.groups.tolist())
    return (
        [row_id for row_id in ids if str(row_id) in present_ids],
        [group for group in groups if keys_of_group(group) & present_groups],
    )


def _require_present(sample: Sample, ids: list[Id], groups: list[Any]) -> None:
    """Raises at an id or a group that no row has, so that a misspelling cannot pass for a deletion.

    It only warns where rows were sampled, since the id may then be real.
    """
    known_ids, known_groups = remembered_among(sample, ids, groups)
    is_known = set(known_ids)
    is_sampled = sample.spill is not None or len(sample.unlabelled or ()) == MAX_UNLABELLED
    absent = {
        "id": [row_id for row_id in ids if row_id not in is_known],
        "group": [group for group in groups if group not in known_groups],
    }
    for kind, values in absent.items():
        if values and not is_sampled:
            raise ValueError(_no_such(kind, values, sample))
        if values:
            warn(
                f"The {kind} {listed(values)} is not in the remembered sample, so it cannot be "
                "checked. Of all rows outside the sample, only the number per class is kept."
            )


def _without_spill(sample: Sample) -> Sample:
    """Replaces the moments of the rows that were left out by those of the sampled rows.

    No single row can be taken out of running moments, so this is the only way to forget one.
    """
    if sample.spill is None:
        return sample
    latent, strata = sample.table.latent, max(sample.classes, 1)
    own = Moments.of(directions(latent) if sample.unit else latent, sample.strata, strata)
    counts = sample.spill.grown(strata).counts * (own.counts > 0)
    return replace(
        sample, spill=Moments(counts, own.means, own.scatter * counts.sum() / len(latent))
    )


def _merging(sample: Sample, numbers: Tensor) -> Sample:
    """The sample in which class c has become class `numbers[c]`."""
    table, count = sample.table, int(numbers.max()) + 1
    if not sample.classes:
        columns = table.targets.new_zeros(len(table), count).index_add(1, numbers, table.targets)
        return replace(sample, table=replace(table, targets=columns.clamp(max=1)))
    spill = sample.spill and sample.spill.grown(sample.classes)
    if spill is not None:
        weights = spill.counts[:, None].to(spill.means.dtype)
        sums, shares = (group_means(x, numbers, count) for x in (weights * spill.means, weights))
        means = sums / shares.clamp(min=1e-9)
        gaps = spill.means - means[numbers]
        counts = spill.counts.new_zeros(count).index_add(0, numbers, spill.counts)
        spill = Moments(counts, means, spill.scatter + (weights * gaps).T @ gaps)
    table = replace(table, targets=numbers[table.targets])
    return replace(sample, table=table, classes=count, spill=spill).with_names_renumbered(numbers)
