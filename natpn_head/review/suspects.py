"""Which training rows are wrong: mislabelled, stray, or a copy of a row with another label."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from natpn_head.basics.notices import warn
from natpn_head.basics.precision import float32_by_default, full_products
from natpn_head.data.ids import unpacked
from natpn_head.families import Family
from natpn_head.fitting.context import Context, training_modes
from natpn_head.fitting.decoder import Design, fit_decoders
from natpn_head.fitting.folds import FOLDS, Folds, bundles_of, keep_every_class, make_folds
from natpn_head.fitting.good_examples import worst_of_each
from natpn_head.fitting.sample import Sample
from natpn_head.labels import Label, Labels
from natpn_head.review.junk import NEIGHBOURS, STRAY_DEVIATIONS, isolation
from natpn_head.review.label_noise import true_label_chances
from natpn_head.review.results import Audit, Finding
from natpn_head.review.space import Space, nearest
from natpn_head.review.traffic import plain_values

VOTERS, CANDIDATES = 10, 32
# Where a score reaches a half: a number's robust deviations, and the odds against a label of a set.
RESIDUAL_DEVIATIONS, LABEL_ODDS = 4.0, 50.0
# Two classes overlap if this share of their rows, and this many, are taken for each other.
OVERLAP_SHARE, OVERLAP_ROWS = 0.15, 4


@float32_by_default()
@full_products()
def audit_of(sample: Sample, labels: Labels, family: Family, context: Context) -> Audit:
    if not labels.has_targets:
        return _of_good_examples(sample, context)
    table = sample.table
    decoded, is_judged = _cross_fit(sample, family, context)
    outputs = decoded(table.labelled)
    overlaps = []
    if sample.classes:
        overlaps = _overlaps(table.targets[is_judged], outputs.argmax(1)[is_judged], labels.classes)
        wrong, suggested = _of_classes(sample, outputs)
        # A decoder that is fitted without the labels found so far finds more of the rest.
        if (is_wrong := (wrong > 0.5) & is_judged).any():
            wrong, suggested = _of_classes(sample, decoded(table.labelled & ~is_wrong))
    else:
        wrong, suggested = _of_others(table.targets, family, family.link(outputs), labels)
    wrong = wrong * is_judged
    stray = _rising(isolation(sample, table.latent, table.keys), STRAY_DEVIATIONS)
    # A small class has few neighbours to offer, and that is no fault of its rows.
    stray = stray * (sample.strata.bincount()[sample.strata] > NEIGHBOURS)
    # The decoder may be sure of anything about a stray, so that problem goes first.
    problems = torch.where(stray > 0.5, 2, (wrong > 0.5).long())
    scores = torch.maximum(wrong, torch.where(stray > 0.5, stray, 0.0))
    in_conflict = _conflicts(table.keys, table.targets, table.labelled)
    problems[in_conflict], scores[in_conflict] = 3, 0.51 + 0.49 * wrong[in_conflict]
    ids, given = unpacked(table.row_ids()), plain_values(labels, table.targets)
    suggestions = plain_values(labels, suggested)
    findings = []
    for row in scores.argsort(descending=True, stable=True).tolist():
        problem = (None, "mislabelled", "stray", "duplicate")[problems[row]]
        suggestion = suggestions[row] if problem != "stray" and wrong[row] > 0.5 else None
        label = given[row] if table.labelled[row] else None
        findings.append(Finding(ids[row], label, suggestion, problem, float(scores[row])))
    return Audit(findings, overlaps)


def _of_good_examples(sample: Sample, context: Context) -> Audit:
    """Without labels, a row can only be a stray: as a whole, or by its worst patches."""
    table = sample.table
    deviations = isolation(sample, table.latent, table.keys) * (len(table) > NEIGHBOURS)
    if sample.patches is not None:
        folds = make_folds(sample, False, replace(context).random).or_by_row()
        worst = worst_of_each(sample, folds, context.device)
        middle, high = worst.quantile(torch.tensor([0.5, 0.84]))
        deviations = deviations.maximum((worst - middle) / (high - middle).clamp(min=0.02))
    scores, ids = _rising(deviations, STRAY_DEVIATIONS).tolist(), unpacked(table.row_ids())
    findings = [
        Finding(row_id, None, None, "stray" if score > 0.5 else None, score)
        for row_id, score in zip(ids, scores, strict=True)
    ]
    return Audit(sorted(findings, key=lambda finding: -finding.score), [])


def _cross_fit(
    sample: Sample, family: Family, context: Context
) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """From a mask of the labels to trust, to out-of-fold outputs; and the rows that can be judged."""
    table = replace(sample.table, pinned=torch.zeros_like(sample.table.pinned))
    sample = replace(sample, table=table)
    random = replace(context).random  # a new one, so that every audit of a head is the same
    dealt = make_folds(sample, False, random).assignment
    dealt = torch.where(dealt < 0, -1, dealt % FOLDS)
    dealt = keep_every_class(dealt, bundles_of([table.keys, table.groups]), sample.strata)
    folds = Folds(dealt, int(dealt.max()) + 1)
    if not folds.count and table.logits is None:
        warn("The rows or groups are too few to hold some out, so no label can be judged.")

    design = training_modes()(Design)(sample)

    @training_modes()
    def decoded(trusted: Tensor) -> Tensor:
        own = replace(sample, table=replace(table, labelled=trusted))
        return fit_decoders(family, design, own, folds, random).outputs.detach()

    return decoded, table.labelled & (folds.held | (table.logits is not None))


def _of_classes(sample: Sample, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's chance of being mislabelled, and its likeliest other class."""
    table, space = sample.table, Space.of(sample)
    given, rows = table.targets[:, None], table.labelled
    rivals = logits.scatter(1, given, -torch.inf).topk(min(CANDIDATES, sample.classes - 1)).indices
    candidates = torch.cat([given, rivals], 1)
    distances, voters = nearest(space.known, space.known, VOTERS, (table.keys, table.keys))
    weights = distances.isfinite() / torch.arange(2.0, voters.shape[1] + 2)
    weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-9)
    votes = ((table.targets[voters][:, None] == candidates[..., None]) * weights[:, None]).sum(-1)
    scores = logits.log_softmax(1).gather(1, candidates).clamp(min=-50)
    views = torch.stack([scores, (votes + 0.01 + 0.1 / sample.classes).log()], -1)
    chances = torch.zeros(candidates.shape, dtype=torch.float64)
    if rows.any():
        chances[rows] = true_label_chances(views[rows], candidates[rows], sample.classes)
    best = chances[:, 1:].argmax(1, keepdim=True)
    return chances[:, 1:].sum(1).clamp(max=1), rivals.gather(1, best)[:, 0]


def _of_others(
    targets: Tensor, family: Family, estimate: Tensor, labels: Labels
) -> tuple[Tensor, Tensor]:
    """The same for sets of labels and for numbers, by the target that fits worst."""
    certain = torch.full((len(targets),), 20.0)
    if (probs := family.probs(estimate, certain)) is not None:
        own = torch.where(targets > 0, probs, 1 - probs).double().clamp(min=1e-12)
        odds = (1 - own) / own
        return _rising(odds.amax(1), LABEL_ODDS), torch.where(
            odds > LABEL_ODDS, 1 - targets, targets
        )
    value = family.value(estimate, certain)
    residuals = family.residuals(value, targets).reshape(len(targets), -1).double()
    errors = residuals.abs()
    spread = torch.maximum(1.48 * errors.median(0).values, errors.quantile(0.8, dim=0) / 1.28)
    least = 1e-3 * targets.reshape(len(targets), -1).double().std(0, correction=0) + 1e-30
    deviations = (residuals / torch.maximum(spread, least)).amax(1)
    return _rising(deviations, RESIDUAL_DEVIATIONS), labels.as_targets(value)


def _rising(values: Tensor, half: float) -> Tensor:
    """From 0 towards 1, and a half at `half`."""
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
    sizes = given.bincount(minlength=len(classes)).tolist()
    taken = Counter(zip(given.tolist(), predicted.tolist(), strict=True))
    found = []
    for a, b in sorted({(min(pair), max(pair)) for pair in taken if pair[0] != pair[1]}):
        share = (taken[a, b] / max(sizes[a], 1) + taken[b, a] / max(sizes[b], 1)) / 2
        if share >= OVERLAP_SHARE and taken[a, b] + taken[b, a] >= OVERLAP_ROWS:
            found.append((classes[a], classes[b], share))
    return sorted(found, key=lambda overlap: -overlap[2])
