"""From a sample of rows to a fitted network, with its scores of rows that it never saw."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from natpn_head.basics.precision import full_products
from natpn_head.calibration.drift import SKETCH_WIDTH, signal_columns
from natpn_head.data.rows import Scores
from natpn_head.fitting.context import Context, training_modes
from natpn_head.fitting.estimating.shift import fit_shift
from natpn_head.fitting.gathering.parts import of_these_inputs
from natpn_head.fitting.gathering.patch_pool import with_patches_of_every_row
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.fitting.gathering.wild_rows import without_wild_rows
from natpn_head.fitting.recipes import recipe_for
from natpn_head.fitting.splitting.folds import Folds
from natpn_head.labels import Labels
from natpn_head.network import PosteriorNetwork, ShiftSignal


@dataclass(frozen=True)
class Fit:
    """What a fit gives. `held_out` are out-of-fold scores of the sample's rows at the indices `rows`.

    `folds` split the `tame` sample, which is without any wild rows.
    """

    labels: Labels
    sample: Sample
    network: PosteriorNetwork
    shift: ShiftSignal | None
    sketching: Tensor
    held_out: Scores
    rows: Tensor
    standard_error: Tensor | None
    tame: Sample
    folds: Folds


@training_modes()
def fit_head(
    sample: Sample,
    labels: Labels,
    context: Context,
    trained: PosteriorNetwork | None = None,
    jointly: bool = False,
) -> Fit:
    """Fits a head on a sample: from scratch, or around a network that was already `trained`.

    `jointly` says that `fit` itself trained it with the backbone, and not the user's own loop.

    Products over the rows run on the context's device. All that is returned is on the CPU.
    """
    parts = of_these_inputs(sample.parts, sample.table.keys)
    given = with_patches_of_every_row(replace(sample, parts=parts))
    sample, tame = without_wild_rows(given)
    recipe = recipe_for(context, sample)(sample, labels, context)
    with full_products(context.device):
        folds = recipe.folds()
        if trained is None:
            candidate = recipe.best(folds)
        else:
            finish = recipe.finish_joint if jointly else recipe.around
            candidate = finish(copy.deepcopy(trained).to("cpu", torch.float32), folds)
        with torch.no_grad():
            shift, shift_scores = fit_shift(sample.table, folds, context.device)
    network, rows = candidate.network, sample.table.take(folds.scored)
    with torch.no_grad():
        shape = (network.width, min(SKETCH_WIDTH, network.width))
        sketching = torch.randn(shape, generator=context.random)
        estimate = network.family.link(candidate.outputs)
        own = network.scores_of(estimate, candidate.log_evidence, rows).tensors()
    own |= {"owners": rows.owners, "targets": rows.targets, "labelled": rows.labelled}
    # `drift` compares means over whole inputs, for which a sample of their parts cannot stand.
    if folds.count and rows.locations is None:
        own |= signal_columns(rows, sketching) | {"keys": rows.keys}
        if not torch.equal(rows.groups, rows.keys):
            # A row that was given no group has its own hash for one, which copies would share.
            own["groups"] = rows.groups + torch.arange(len(rows)) * (rows.groups == rows.keys)
    scores = Scores(**own, shift=shift_scores)
    unseen = slice(None if folds.count else 0)
    given = replace(given, patches=candidate.patches)
    indices = tame[folds.scored][unseen]
    held_out, error = scores.take(unseen), candidate.standard_error
    return Fit(labels, given, network, shift, sketching, held_out, indices, error, sample, folds)
