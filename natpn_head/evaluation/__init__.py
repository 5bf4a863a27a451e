"""Is this head any good on my data? Metrics, the free baselines beside them, and the report."""

from natpn_head.evaluation.result import Evaluation

__all__ = ["Evaluation"]
