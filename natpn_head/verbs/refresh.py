"""`refresh`: a new density and calibration around the decoder that a user's loop has trained."""

from dataclasses import replace

import torch

from natpn_head.basics.notices import listed, warn
from natpn_head.fitting.fit import fit_head
from natpn_head.fitting.gathering.collect import collect
from natpn_head.fitting.recipes import recipe_for
from natpn_head.network import NamedNetwork
from natpn_head.state import FitState
from natpn_head.verbs.fit import Request, job_of, state_of, with_trained_rows
from natpn_head.verbs.scorers import OneScorer


def refresh(scorer: OneScorer, request: Request) -> FitState:
    """Fits the density and the thresholds on these inputs, around the present decoder."""
    encoder, state, context, layout = scorer.encoder, scorer.state, scorer.context(), scorer.layout
    scorer.family.require_own_head("refresh")
    source, memory = request.source, state.memory
    if not source.count():
        raise ValueError("refresh needs inputs, and there are none.")
    has_labels = layout.has_known_labels(source, request.labels, scorer.labels)
    job = job_of(encoder, context, request, layout, scorer.labels, has_labels, memory.kept)
    changed = state.staleness(encoder).latents_moved
    network = state.network.without_votes() if changed else state.network
    if changed and isinstance(state.network, NamedNetwork):
        warn(
            "The names' latents are no longer true, so they are dropped. Pass them to update again."
        )
    guess = torch.no_grad()(lambda reading: state.score(reading, not changed).value)
    sample = collect(job, encoder.batches(source, job.run), guess=guess)
    trained = torch.cat([memory.trained, memory.seen()]).unique() if changed else memory.trained
    if memory.kept is not None and memory.kept.strays is not None:
        if changed:
            warn("The known strays' latents are no longer true. Pass them to update again.")
        else:
            sample = replace(sample, strays=memory.kept.strays, stray_names=memory.kept.stray_names)
    fitted = fit_head(with_trained_rows(sample, trained), scorer.labels, context, network)
    if sample.classes and not encoder.keeps_classifier and not sample.totals().all():
        absent = scorer.labels.only((sample.totals() == 0).nonzero()[:, 0].tolist()).classes
        warn(f"These rows lack the classes {listed(absent)}, whose inputs will be unfamiliar.")
    own = {"trained": trained, "is_tuned": state.is_tuned or changed}
    if not recipe_for(context).has_decoder:
        return state_of(fitted, encoder, context, state, **own)
    # The same parameter objects, which the user's optimizer holds.
    network = fitted.network.with_weights_of(network)
    error = state.calibration.on_cpu().standard_error
    fitted = replace(fitted, network=network, standard_error=error)
    new = state_of(fitted, encoder, context, state, **own)
    if changed or memory.kept is None:
        return new
    # The old latents are still true, and `update` needs their labels.
    seen = torch.cat([memory.kept.seen, sample.seen]).unique()
    kept = memory.kept.followed_by(sample).for_memory() if has_labels else memory.kept
    return new.replace(memory=replace(memory, kept=replace(kept, seen=seen)))
