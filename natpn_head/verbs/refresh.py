"""`refresh`: a new density and calibration around the decoder that a user's loop has trained."""

from dataclasses import replace
from typing import Any

import torch

from natpn_head.basics.notices import listed, warn
from natpn_head.encoding.batches import Pass
from natpn_head.fitting.collect import collect
from natpn_head.fitting.fit import fit_head
from natpn_head.fitting.row_ids import RowIds
from natpn_head.state import FitState
from natpn_head.verbs.fit import job_of, pinning, state_of
from natpn_head.verbs.scorers import OneScorer


def refresh(scorer: OneScorer, inputs: Any, labels: Any, groups: Any, run: Pass) -> FitState:
    encoder, state, context = scorer.encoder, scorer.state, scorer.context()
    source, memory = scorer.source(inputs), state.memory
    if not source.count():
        raise ValueError("refresh needs inputs, and there are none.")
    has_labels = source.has_known_labels(labels, scorer.labels)
    job = job_of(encoder, context, source, scorer.labels, has_labels, groups, run)
    changed = state.latents_moved(encoder)
    job = replace(job, ids=RowIds.of(source, inputs, None, memory.kept))
    network = state.network
    if changed and network.blend:
        network = network.replace(blend=None, voter=None)
    guess = torch.no_grad()(lambda reading: state.score(reading, not changed).value)
    sample = collect(job, encoder.batches(source, job.run), guess=guess)
    trained = torch.cat([memory.trained, memory.seen()]).unique() if changed else memory.trained
    if memory.kept is not None and memory.kept.strays is not None:
        if changed:
            warn("The known strays' latents are no longer true. Pass them to update again.")
        else:
            sample = replace(sample, strays=memory.kept.strays, stray_names=memory.kept.stray_names)
    fitted = fit_head(pinning(sample, trained), scorer.labels, context, network)
    if sample.classes and not encoder.keeps_classifier and not sample.totals().all():
        absent = scorer.labels.only((sample.totals() == 0).nonzero()[:, 0].tolist()).classes
        warn(f"These rows lack the classes {listed(absent)}, whose inputs will be unfamiliar.")
    network = fitted.network
    if scorer.labels.has_targets:  # the same parameter objects, for the user's optimizer
        network = network.replace(
            bottleneck=state.network.bottleneck, decoder=state.network.decoder
        )
    fitted, is_tuned = (
        replace(fitted, network=network, doubt=state.calibration.on_cpu().doubt),
        state.is_tuned or changed,
    )
    new = state_of(fitted, encoder, context, trained, state.columns, is_tuned, state)
    if changed or memory.kept is None or not scorer.labels.has_targets:
        return new
    # The old latents are still true, and `update` needs their labels.
    seen = torch.cat([memory.kept.seen, sample.seen]).unique()
    kept = memory.kept.followed_by(sample).for_memory() if has_labels else memory.kept
    return new.replace(memory=replace(memory, kept=replace(kept, seen=seen)))
