"""A damaged file in `cache_dir` is computed again, and never used."""

import numpy as np
import torch
from samples import QUIET, blobs, mlp

import natpn_head as natpn


def test_no_damage_to_cached_features_changes_a_fit(tmp_path):
    (x, y), backbone, random = blobs(240), mlp(8), np.random.default_rng(0)

    def evidence():
        model = natpn.attach(backbone).fit(x, y, cache_dir=tmp_path, batch_size=2, **QUIET)
        return model.predict(x).log_evidence

    truth = evidence()
    whole = {path: path.read_bytes() for path in sorted(tmp_path.rglob("*.safetensors"))}
    assert len(whole) == 120
    (empty, cut, *others) = whole
    empty.write_bytes(b"")
    cut.write_bytes(whole[cut][:-9])
    for path in others:
        contents = bytearray(whole[path])
        contents[random.integers(len(contents))] ^= 1 << random.integers(8)
        path.write_bytes(contents)
    assert torch.equal(evidence(), truth)
    assert {path: path.read_bytes() for path in whole} == whole
