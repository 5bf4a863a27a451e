"""Which training rows are wrong: mislabelled, stray, or a copy of a row with another label."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from natpn_head.basics.notices import warn
from natpn_head.basics.precision import float32_by_default, full_products
from natpn_head.data.ids import unpacked
from natpn_head.data.rows import item_keys
from natpn_head.families import Family
from natpn_head.fitting.context import Context, training_modes
from natpn_head.fitting.estimating.decoder import Design, fit_decoders
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.fitting.recipes.answers import verified_wholes
from natpn_head.fitting.recipes.good_examples import worst_of_each
from natpn_head.fitting.splitting.folds import folds_of_all_rows, make_folds
from natpn_head.labels import Label, Labels
from natpn_head.layouts.base import plain_locations
from natpn_head.review.junk import NEIGHBOURS, STRAY_DEVIATIONS, isolation
from natpn_head.review.label_noise import true_label_chances
from natpn_head.review.results import Audit, Finding
from natpn_head.review.space import Space, nearest_others
from natpn_head.review.traffic import plain_values

VOTERS, CANDIDATES = 10, 32
# Where a score reaches a half: a number's robust deviations, and the odds against a label of a set.
RESIDUAL_DEVIATIONS, LABEL_ODDS = 4.0, 50.0
# Two classes overlap if this share of their rows, and this many, are taken for each other.
OVERLAP_SHARE, OVERLAP_ROWS = 0.15, 4


@float32_by_default()
@full_products()
def audit_of(sample: Sample, labels: Labels, family: Family, context: Context) -> Audit:
    """Ranks the sample's rows, the most suspect first."""
    return TASK_AUDITS.get(context.task, _of_labels)(sample, labels, family, context)


def _of_labels(sample: Sample, labels: Labels, family: Family, context: Context) -> Audit:
    """The audit of labelled rows, by fits that did not see them."""
    table = sample.table
    decoded, is_judged = _cross_fit(sample, family, context)
    outputs = decoded(table.labelled)
    overlaps = []
    if sample.classes:
        overlaps = _overlaps(table.targets[is_judged], outputs.argmax(1)[is_judged], labels.classes)
        neighbours = nearest_others(Space.of(sample).known, VOTERS, table.keys)
        wrong, suggested = _of_classes(sample, outputs, *neighbours)
        # A decoder that is fitted without the labels found so far finds more of the rest.
        if (is_wrong := (wrong > 0.5) & is_judged).any():
            wrong, suggested = _of_classes(sample, decoded(table.labelled & ~is_wrong), *neighbours)
    else:
        wrong, suggested = _of_others(table.targets, family, family.link(outputs), labels)
    wrong = wrong * is_judged
    stray = _rising(isolation(sample, table.latent, table.keys), STRAY_DEVIATIONS)
    # A small class has few neighbours to offer, and that is no fault of its rows.
    stray = stray * (sample.strata.bincount()[sample.strata] > NEIGHBOURS)
    # The decoder may be sure of anything about a stray, so that problem goes first.
    problems = torch.where(stray > 0.5, 2, (wrong > 0.5).long())
    scores = torch.maximum(wrong, torch.where(stray > 0.5, stray, 0.0))
    in_conflict = _conflicts(item_keys(table.keys, table.locations), table.targets, table.labelled)
    problems[in_conflict], scores[in_conflict] = 3, 0.51 + 0.49 * wrong[in_conflict]
    ids, given = unpacked(table.row_ids()), plain_values(labels, table.targets)
    suggestions = plain_values(labels, suggested)
    places = plain_locations(table.locations, len(table))
    findings = []
    for row in scores.argsort(descending=True, stable=True).tolist():
        problem = (None, "mislabelled", "stray", "duplicate")[problems[row]]
        suggestion = suggestions[row] if problem != "stray" and wrong[row] > 0.5 else None
        label = given[row] if table.labelled[row] else None
        score = float(scores[row])
        findings.append(Finding(ids[row], label, suggestion, problem, score, places[row]))
    return Audit(findings, overlaps)


def _of_good_examples(sample: Sample, labels: Labels, family: Family, context: Context) -> Audit:
    """The audit of rows without labels. A row can only be a stray: as a whole, or by its worst patches."""
    table = sample.table
    deviations = isolation(sample, table.latent, table.keys) * (len(table) > NEIGHBOURS)
    if sample.patches is not None:
        folds = make_folds(sample, replace(context).random).or_by_row()
        worst = worst_of_each(sample, folds, context.device)
        middle, high = worst.quantile(torch.tensor([0.5, 0.84]))
        deviations = deviations.maximum((worst - middle) / (high - middle).clamp(min=0.02))
    scores, ids = _rising(deviations, STRAY_DEVIATIONS).tolist(), unpacked(table.row_ids())
    findings = [
        Finding(row_id, None, None, "stray" if score > 0.5 else None, score)
        for row_id, score in zip(ids, scores, strict=True)
    ]
    return Audit(sorted(findings, key=lambda finding: -finding.score), [])


def _of_answers(sample: Sample, labels: Labels, family: Family, context: Context) -> Audit:
    """The audit of judged answers. A verdict that the verifier finds unlikely may have a bad reference."""
    table, random = sample.table, replace(context).random
    with training_modes():
        log_odds = verified_wholes(sample, folds_of_all_rows(sample, random), random)[1][:, 0]
    against = torch.where(table.targets, -log_odds, log_odds).exp()
    scores = (_rising(against, LABEL_ODDS) * table.labelled).tolist()
    rows = zip(
        unpacked(table.row_ids()), table.targets.tolist(), table.labelled, scores, strict=True
    )
    findings = [
        Finding(row_id, right, not right, "mislabelled", score)
        if score > 0.5
        else Finding(row_id, right if is_judged else None, None, None, score)
        for row_id, right, is_judged, score in rows
    ]
    return Audit(sorted(findings, key=lambda finding: -finding.score), [])


# The tasks that bring an audit of their own.
TASK_AUDITS = {"anomaly": _of_good_examples, "answers": _of_answers}


def _cross_fit(
    sample: Sample, family: Family, context: Context
) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """Gives a function from a mask of the labels to trust to the decoder's out-of-fold outputs.

    Also gives a mask of the rows that those outputs can judge.
    """
    table = replace(sample.table, was_trained_on=torch.zeros_like(sample.table.was_trained_on))
    sample = replace(sample, table=table)
    random = replace(context).random  # a new one, so that every audit of a head is the same
    folds = folds_of_all_rows(sample, random)
    if not folds.count and table.logits is None:
        warn("The rows or groups are too few to hold some out, so no label can be judged.")

    design = training_modes()(Design)(sample)

    @training_modes()
    def decoded(trusted: Tensor) -> Tensor:
        own = replace(sample, table=replace(table, labelled=trusted))
        return fit_decoders(family, design, own, folds, random).outputs.detach()

    return decoded, table.labelled & (folds.held | (table.logits is not None))


def _of_classes(
    sample: Sample, logits: Tensor, distances: Tensor, voters: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's chance of being mislabelled, and its likeliest other class.

    `voters` are each row's nearest other rows, at `distances`.
    """
    table = sample.table
    given, rows = table.targets[:, None], table.labelled
    rivals = logits.scatter(1, given, -torch.inf).topk(min(CANDIDATES, sample.classes - 1)).indices
    candidates = torch.cat([given, rivals], 1)
    weights = distances.isfinite() / torch.arange(2.0, voters.shape[1] + 2)
    weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-9)
    votes = ((table.targets[voters][:, None] == candidates[..., None]) * weights[:, None]).sum(-1)
    scores = logits.log_softmax(1).gather(1, candidates).clamp(min=-50)
    views = torch.stack([scores, (votes + 0.01 + 0.1 / sample.classes).log()], -1)
    chances = torch.zeros(candidates.shape, dtype=torch.float64)
    if rows.any():
        chances[rows] = true_label_chances(views[rows], candidates[rows], sample.totals())
    best = chances[:, 1:].argmax(1, keepdim=True)
    return chances[:, 1:].sum(1).clamp(max=1), rivals.gather(1, best)[:, 0]


def _of_others(
    targets: Tensor, family: Family, estimate: Tensor, labels: Labels
) -> tuple[Tensor, Tensor]:
    """`_of_classes` for sets of labels and for numbers. A row is judged by its worst target."""
    certain = torch.full((len(targets),), 20.0)
    if (probs := family.probs(estimate, certain)) is not None:
        own = torch.where(targets > 0, probs, 1 - probs).double().clamp(min=1e-12)
        odds = (1 - own) / own
        suggested = torch.where(odds > LABEL_ODDS, 1 - targets, targets)
        return _rising(odds.amax(1), LABEL_ODDS), suggested
    value = family.value(estimate, certain)
    residuals = family.residuals(value, targets).reshape(len(targets), -1).double()
    errors = residuals.abs()
    spread = torch.maximum(1.48 * errors.median(0).values, errors.quantile(0.8, dim=0) / 1.28)
    least = 1e-3 * targets.reshape(len(targets), -1).double().std(0, correction=0) + 1e-30
    deviations = (residuals / torch.maximum(spread, least)).amax(1)
    return _rising(deviations, RESIDUAL_DEVIATIONS), labels.as_targets(value)


def _rising(values: Tensor, half: float) -> Tensor:
    """Maps values from 0 upwards to scores from 0 towards 1, with `half` going to 0.5."""
    return 1 - 1 / (1 + (values.double().clamp(min=0) / half).square())


def _conflicts(keys: Tensor, targets: Tensor, labelled: Tensor) -> Tensor:
    """A mask of the rows whose input is also there with another label."""
    kinds = targets.reshape(len(keys), -1).unique(dim=0, return_inverse=True)[1]
    distinct = torch.stack([keys, kinds], 1)[labelled].unique(dim=0)[:, 0]
    inputs, counts = distinct.unique(return_counts=True)
    return torch.isin(keys, inputs[counts > 1]) & labelled


def _overlaps(
    given: Tensor, predicted: Tensor, classes: list[Label]
) -> list[tuple[Label, Label, float]]:
    """The pairs of classes that are often taken for each other, with that share, the worst first."""
    sizes = given.bincount(minlength=len(classes)).tolist()
    taken = Counter(zip(given.tolist(), predicted.tolist(), strict=True))
    found = []
    for a, b in sorted({(min(pair), max(pair)) for pair in taken if pair[0] != pair[1]}):
        share = (taken[a, b] / max(sizes[a], 1) + taken[b, a] / max(sizes[b], 1)) / 2
        if share >= OVERLAP_SHARE and taken[a, b] + taken[b, a] >= OVERLAP_ROWS:
            found.append((classes[a], classes[b], share))
    return sorted(found, key=lambda overlap: -overlap[2])
