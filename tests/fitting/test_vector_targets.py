import pytest
import torch

import natpn_head as natpn


def test_forward_ignores_marked_directions_and_refuses_zero_ones():
    x = torch.randn(100, 4)
    y = torch.nn.functional.normalize(x[:, :3] + 0.2 * torch.randn(100, 3))
    head = natpn.NatPNHead("direction").fit(x, y, progress=False)
    y[0] = -100
    torch.testing.assert_close(head(x, y).loss, head(x[1:], y[1:]).loss)
    y[0] = 0
    with pytest.raises(ValueError, match="zero vector"):
        head(x, y)
