"""`audit`: the remembered rows, the most suspect first."""

from natpn_head.basics.notices import warn
from natpn_head.review.results import Audit
from natpn_head.review.suspects import audit_of
from natpn_head.verbs.review import rows_to_compare
from natpn_head.verbs.scorers import OneScorer


def audit(scorer: OneScorer) -> Audit:
    sample = rows_to_compare(scorer, "audit")
    scorer.check_weights()
    if sample.spill is not None:
        warn(
            f"Only {len(sample.table):,} of the {int(sample.totals().sum()):,} rows are remembered, "
            "and audited. To audit all, fit a head on each part of them."
        )
    if sample.table.pinned.any():
        warn(
            "The backbone was trained on these labels, so wrong ones may look right. A head on "
            "the frozen backbone finds more."
        )
    return audit_of(sample, scorer.labels, scorer.family.on_cpu(), scorer.context())
