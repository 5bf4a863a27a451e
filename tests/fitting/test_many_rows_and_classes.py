"""What keeps the time linear in the rows and the classes, against the exact computation."""

import pytest
import torch
from samples import QUIET, accuracy
from torch.nn import functional

import natpn_head as natpn
from natpn_head.fitting.estimating import decoder
from natpn_head.fitting.estimating.shortlists import LISTED, Shortlists
from natpn_head.review.space import MOST_COMPARED, nearest_others


def clouds(classes, rows, width=32, seed=0, gap=1.2):
    """Unit Gaussians around fixed centres, in no order of class."""
    centres = gap * torch.randn(classes, width, generator=torch.Generator().manual_seed(9))
    random = torch.Generator().manual_seed(seed)
    labels = torch.randperm(rows, generator=random) % classes
    return centres[labels] + torch.randn(rows, width, generator=random), labels


def test_a_shortlist_that_leaves_one_class_out_gives_the_exact_loss_and_gradient():
    x, y = clouds(LISTED + 1, 2000)
    coefficients = torch.randn(2, 33, LISTED + 1, requires_grad=True)
    found = Shortlists.of(x, x.var(0), y, LISTED + 1).losses(coefficients)
    truth = [
        functional.cross_entropy(own[0] + x @ own[1:], y, reduction="none") for own in coefficients
    ]
    torch.testing.assert_close(found, torch.stack(truth), atol=1e-3, rtol=1e-4)
    slopes = [torch.autograd.grad(own.sum(), coefficients) for own in (found, sum(truth))]
    torch.testing.assert_close(*slopes, atol=1e-2, rtol=1e-3)


def test_a_decoder_on_shortlists_is_as_good_as_one_on_all_classes(monkeypatch):
    (x, y), (fresh, truth) = clouds(500, 2500), clouds(500, 2000, seed=1)

    def right():
        head = natpn.NatPNHead().fit(x, y, **QUIET)
        return float((head._head.network.decoder(fresh).argmax(1) == truth).float().mean())

    ours = right()
    monkeypatch.setattr(decoder, "MANY_CLASSES", 10_000)
    assert 0.8 < ours == pytest.approx(right(), abs=0.015)


def test_votes_are_right_where_the_bank_is_just_large_enough_for_every_row():
    (x, y), (fresh, truth) = clouds(220, 1100, 128, gap=0.7), clouds(220, 500, 128, 1, 0.7)
    head = natpn.NatPNHead().fit(x, y, **QUIET)
    assert head._head.network.evidence.bank.centres.shape[1] == 1100
    assert accuracy(head.predict(fresh), truth) > 0.95


def test_neighbours_that_are_sought_by_cells_are_nearly_all_the_true_ones():
    x, _ = clouds(30, 3 * MOST_COMPARED)
    keys = torch.arange(len(x)) // 2
    distances, found = nearest_others(x, 10, keys)
    gaps = torch.cdist(x[:500], x).masked_fill(keys[:500, None] == keys, torch.inf)
    truth = gaps.topk(10, largest=False).indices
    assert (found[:500, :, None] == truth[:, None]).any(1).float().mean() > 0.98
    torch.testing.assert_close(distances[:500], gaps.gather(1, found[:500]), atol=1e-3, rtol=0)
