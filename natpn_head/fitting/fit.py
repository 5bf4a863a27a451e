"""From a sample of rows to a fitted network, with its scores of rows that it never saw."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from natpn_head.basics.precision import full_products
from natpn_head.calibration.drift import SKETCH_WIDTH, with_signals
from natpn_head.data.rows import Scores
from natpn_head.fitting.context import Context, training_modes
from natpn_head.fitting.good_examples import GoodExamples
from natpn_head.fitting.patch_pool import with_patches_of_every_row
from natpn_head.fitting.recipes import RECIPES
from natpn_head.fitting.sample import Sample
from natpn_head.fitting.shift import fit_shift
from natpn_head.fitting.wild import without_wild_rows
from natpn_head.labels import Labels
from natpn_head.network import PosteriorNetwork, ShiftSignal


@dataclass(frozen=True)
class Fit:
    """`held_out` are the out-of-fold scores of the sample's rows at the indices `rows`."""

    labels: Labels
    sample: Sample
    network: PosteriorNetwork
    shift: ShiftSignal | None
    sketching: Tensor
    held_out: Scores
    rows: Tensor
    doubt: Tensor | None


@training_modes()
def fit_head(
    sample: Sample,
    labels: Labels,
    context: Context,
    trained: PosteriorNetwork | None = None,
    jointly: bool = False,
) -> Fit:
    """From scratch; or around a network that the user's loop, or else joint training, `trained`.

    Products over the rows run on the context's device. All that is returned is on the CPU.
    """
    given = with_patches_of_every_row(sample)
    sample, tame = without_wild_rows(given)
    kind = RECIPES[context.settings.recipe] if labels.has_targets else GoodExamples
    recipe = kind(sample, labels, context)
    with full_products(context.device):
        folds = recipe.folds()
        if trained is None:
            candidate = recipe.best(folds)
        else:
            finish = recipe.finish_joint if jointly else recipe.around
            candidate = finish(copy.deepcopy(trained).to("cpu", torch.float32), folds)
        with torch.no_grad():
            shift, shift_scores = fit_shift(sample.table, folds, context.random, context.device)
    network, rows = candidate.network, sample.table.take(folds.scored)
    with torch.no_grad():
        shape = (network.width, min(SKETCH_WIDTH, network.width))
        sketching = torch.randn(shape, generator=context.random)
        estimate = network.family.link(candidate.outputs)
        scores = network.scores_of(estimate, candidate.log_evidence, rows)
    scores = replace(scores, shift=shift_scores, targets=rows.targets, labelled=rows.labelled)
    # Sampled positions cannot stand for the whole inputs that `drift` compares.
    if folds.count and not labels.per_position:
        # A row that was given no group has its own hash for one.
        groups = rows.groups + torch.arange(len(rows)) * (rows.groups == rows.keys)
        groups_or_none = None if torch.equal(rows.groups, rows.keys) else groups
        scores = replace(
            with_signals(scores, rows, sketching), keys=rows.keys, groups=groups_or_none
        )
    unseen = slice(None if folds.count else 0)
    given = replace(given, patches=candidate.patches)
    indices = tame[folds.scored][unseen]
    return Fit(
        labels, given, network, shift, sketching, scores.take(unseen), indices, candidate.doubt
    )
