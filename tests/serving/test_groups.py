"""A request may say whose inputs it has, and the test for drift takes that into account."""

import json

import pytest
import torch
from samples import blobs


def test_groups_stay_with_their_inputs_and_change_no_answer(serve, head, rows, monkeypatch):
    seen, drift = [], head.drift

    def noting(inputs, groups, **options):
        seen.append(([item.tolist() for item in inputs], groups))
        return drift(inputs, groups=groups, **options)

    monkeypatch.setattr(head, "drift", noting)
    client = serve(head, drift_window=9)
    assert client.ask(rows[:3]).json() == client.ask(rows[:3], group="zoë").json()
    client.ask(rows[3:7], groups=[2**70, None, 0.5, ""], group=None)
    client.ask(rows[7:9], group=0)
    client.ask(rows[9:10])
    assert client.get("/drift").json()["inputs"] == 9
    assert seen == [(rows[1:10], ["zoë", "zoë", 2**70, None, 0.5, None, 0, 0, None])]
    route = client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    schema = route["requestBody"]["content"]["application/json"]["schema"]
    assert {"group", "groups"} < set(schema["properties"])


def test_a_group_that_cannot_be_read_is_refused(serve, head, rows):
    client = serve(head)
    for fields, cause in (
        ({"group": 1, "groups": [1, 2]}, "not both"),
        ({"group": [1, 2]}, 'use "groups"'),
        ({"groups": "ab"}, 'use "group"'),
        ({"groups": []}, "0 values for 2 inputs"),
        ({"groups": [1, [2]]}, 'Row 1 of "groups" is [2]'),
        ({"group": True}, '"group" is True'),
        ({"group": {"id": 1}}, "Give a string"),
        ({"group": float("nan")}, "finite number"),
        ({"group": "a" * 1001}, "at most 1,000 characters"),
    ):
        response = client.post("/predict", content=json.dumps({"inputs": rows[:2], **fields}))
        assert (response.status_code, cause in response.json()["detail"]) == (422, True)
    assert client.get("/drift").status_code == 409


@pytest.mark.parametrize(
    ("is_grouped", "shift", "expected"),
    [(True, 0, range(4)), (False, 0, range(10, 21)), (True, 2, range(18, 21))],
)
def test_users_with_many_rows_are_not_drift(is_grouped, shift, expected, serve, head):
    client, alarms = serve(head, drift_window=200), 0
    for seed in range(20):
        random, pool = torch.Generator().manual_seed(seed), blobs(seed=100 + seed)[0]
        users = pool[torch.randperm(len(pool), generator=random)[:20]] + shift
        traffic = users + 0.02 * torch.randn(10, *users.shape, generator=random)
        fields = {"groups": list(range(20))} if is_grouped else {}
        for turn in traffic:
            assert client.ask(turn.tolist(), **fields).status_code == 200
        alarms += client.get("/drift").json()["drifted"]
    assert alarms in expected
