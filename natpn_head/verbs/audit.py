"""`audit`: the remembered rows, the most suspect first."""

from typing import Any

from natpn_head.basics.notices import warn
from natpn_head.data.ids import Id, unpacked
from natpn_head.encoding.batches import Pass, encoded_batches
from natpn_head.encoding.encoder import Backbone
from natpn_head.review.results import Audit
from natpn_head.review.suspects import audit_of
from natpn_head.verbs.scorers import OneScorer


def audit(scorer: OneScorer) -> Audit:
    """Ranks the remembered rows, and warns where they cannot show every wrong label."""
    sample = scorer.state.memory.rows("audit")
    scorer.check_weights()
    if sample.spill is not None:
        warn(
            f"Only {len(sample.table):,} of the {int(sample.totals().sum()):,} rows are remembered, "
            "and audited. To audit all, fit a head on each part of them."
        )
    if sample.table.was_trained_on.any():
        warn(
            "The backbone was trained on these labels, so wrong ones may look right. A head on "
            "the frozen backbone finds more."
        )
    return audit_of(sample, scorer.labels, scorer.family.on_cpu(), scorer.context())


def positions_of_rows(scorer: OneScorer, inputs: Any) -> dict[Id, int]:
    """Where each remembered row is among these inputs, by their hashes; the backbone does not run."""
    table = scorer.state.memory.sample("audit").table
    places = {key: place for place, key in hashes_of(scorer, inputs).items()}
    rows = zip(unpacked(table.row_ids()), table.keys.tolist(), strict=True)
    return {row_id: places[key] for row_id, key in rows if key in places}


def hashes_of(scorer: OneScorer, inputs: Any) -> dict[int, int]:
    """The hash by which a head knows each input, by the input's place; the backbone does not run."""
    source, run = scorer.source(inputs), Pass(32, False, scorer.layout, keyed=True)
    if isinstance(encoder := scorer.encoder, Backbone):
        hashed: Any = ((x.keys, x.indices) for x in encoded_batches(encoder.adapter, source, run))
    else:
        hashed = ((x.inputs.keys, x.inputs.indices.tolist()) for x in encoder.batches(source, run))
    return {
        place: key
        for keys, places in hashed
        for place, key in zip(places, keys.tolist(), strict=True)
    }
