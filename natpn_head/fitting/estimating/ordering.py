"""Teaches the decoder the order of its classes.

Across the grades, logits are a trend, a bend and a ragged rest. The trend pools the rows of all
grades, so it is surer than the rest. Held-out rows say how much each part counts.
"""

import torch
from torch import Tensor
from torch.nn import functional

from natpn_head.density.mixing import Mixing

# For the trend, the bend and the rest: the factors to start from, on the logits and on the votes.
USUAL = torch.tensor([[0.25, 0.1, 0.0], [0.75, 0.3, 0.0]], dtype=torch.float32)
# Votes lie between 0 and 1, so they count in this unit.
VOTE_UNIT = 4.0
# In nats, per squared distance from the usual factors and from no bias.
PENALTY = 0.5


def fit_mixing(logits: Tensor, votes: Tensor, targets: Tensor) -> Mixing:
    """The mixing under which held-out rows' labels are likeliest, given their (N, C) outputs."""
    parts, usual = _projections(logits.shape[1]), USUAL
    changes, bias = (torch.zeros_like(x, requires_grad=True) for x in (usual, logits[0]))
    optimizer = torch.optim.LBFGS([changes, bias], max_iter=50, line_search_fn="strong_wolfe")

    def maps() -> tuple[Tensor, Tensor]:
        of_logits, of_votes = torch.einsum("sp,pij->sij", usual + changes, parts)
        return of_logits, VOTE_UNIT * of_votes

    def objective() -> Tensor:
        optimizer.zero_grad()
        of_logits, of_votes = maps()
        loss = functional.cross_entropy(logits @ of_logits + votes @ of_votes + bias, targets)
        loss = loss + PENALTY * (changes.square().sum() + bias.square().sum()) / len(targets)
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    return Mixing(*maps(), bias)


def _projections(grades: int) -> Tensor:
    """(3, C, C): onto the linear part of C values, the quadratic part, and the rest but the mean."""
    axes = torch.linalg.qr(torch.linspace(-1, 1, grades)[:, None] ** torch.arange(3))[0]
    mean, trend, bend = (axes[:, i : i + 1] @ axes[:, i : i + 1].T for i in range(3))
    return torch.stack([trend, bend, torch.eye(grades) - mean - trend - bend])
