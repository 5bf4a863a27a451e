import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from natpn_head.density.patch_memory import NEIGHBOURS, RIDGE, PatchMemory, farthest_points


@pytest.mark.parametrize("size", [1, 5, 100, 1001])
def test_the_distance_is_that_to_the_best_blend_of_the_nearest(size):
    points, asked = torch.randn(size, 12), torch.randn(300, 12)
    expected = []
    for row, gaps in zip(asked.double().numpy(), cdist(asked, points), strict=True):
        steps = points.numpy()[gaps.argsort()[:NEIGHBOURS]] - row
        ridges = RIDGE * np.sum(steps**2, 1)
        weights = np.linalg.solve(steps @ steps.T + np.diag(ridges), np.ones(len(steps)))
        weights /= weights.sum()
        expected.append(np.sqrt(np.sum((weights @ steps) ** 2) + ridges @ weights**2))
    memory = PatchMemory(points, points.mean(0), torch.eye(12))
    np.testing.assert_allclose(memory(asked), expected, rtol=1e-3)


def test_copies_and_constant_patches_get_a_finite_distance():
    for points in (torch.ones(300, 4), torch.zeros(300, 4), 1e6 * torch.randn(3, 4).repeat(100, 1)):
        distances = PatchMemory(points, points.mean(0), torch.eye(4))(points)
        assert (distances > 0).all()
        assert distances.isfinite().all()


@pytest.mark.parametrize("spread", [0.0, 20.0])
def test_farthest_points_cover_about_as_well_as_one_at_a_time(spread):
    points = spread * torch.randn(30, 6).repeat(100, 1) + torch.randn(3000, 6)
    apart = cdist(points, points)
    gaps = apart[0]
    for _ in range(399):
        gaps = np.minimum(gaps, apart[gaps.argmax()])
    chosen = farthest_points(points, 400)
    assert len(chosen.unique()) == 400
    assert apart[chosen].min(0).max() < 1.1 * gaps.max()
    assert len(farthest_points(torch.ones(500, 3), 400).unique()) == 400
