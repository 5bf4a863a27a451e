"""The queue, the limits, the token, and the routes beside /predict."""

import http.client
import json
import math
import socket
from contextlib import closing

import pytest
import torch

from natpn_head.backends import BackendError
from natpn_head.serving import recent


def values(response):
    return [record["value"] for record in response.json()]


def status_of_unfinished(client, headers, body=b""):
    """What the server says to a request whose body has not all come."""
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60) as line:
        line.sendall(f"POST /predict HTTP/1.1\r\nHost: here\r\n{headers}\r\n\r\n".encode() + body)
        return int(line.makefile("rb").readline().split()[1])


def test_requests_that_wait_together_are_one_batch(serve, hold, head, rows):
    expected, client = head.predict(rows[:21]), serve(head)
    gate = hold(head, "predict")
    asked = [client.ask_later(rows[:1])]
    assert gate.reached.wait(60)
    asked += [client.ask_later(rows[i : i + 2], explain=i == 5) for i in range(1, 21, 2)]
    client.wait_for("waiting_inputs", 20)
    gate.opened.set()
    records = [record for each in asked for record in each.result().json()]
    assert gate.sizes == [1, 20]
    assert [x["log_evidence"] for x in records] == pytest.approx(expected.log_evidence, abs=1e-3)
    assert [row for row, record in enumerate(records) if "reason" in record] == [5, 6]
    assert (client.metric("batch_inputs_count"), client.metric("batch_inputs_sum")) == (2, 21)


def test_a_request_that_offers_http_2_is_answered(serve, head, rows):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    response = serve(head).post("/predict", json={"inputs": rows[:2]}, headers=offer)
    assert values(response) == head.predict(rows[:2]).value


def test_a_full_queue_refuses_at_once(serve, hold, head, rows):
    client, gate = serve(head, max_queue=4), hold(head, "predict")
    accepted = [client.ask_later(rows[:1])]
    assert gate.reached.wait(60)
    accepted.append(client.ask_later(rows[:3]))
    client.wait_for("waiting_inputs", 3)
    refused = client.ask(rows[:2])
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    accepted.append(client.ask_later(rows[:1]))
    client.wait_for("waiting_inputs", 4)
    assert status_of_unfinished(client, "Content-Length: 100") == 429
    assert client.get("/health").status_code == 200
    gate.opened.set()
    assert [values(each.result()) for each in accepted] == [[0], [0, 1, 2], [0]]
    assert values(client.ask(rows[:4])) == [0, 1, 2, 0]
    assert client.metric("requests_total", status="429") == 2


def test_requests_whose_clients_hung_up_are_dropped(serve, hold, head, rows):
    client, gate = serve(head, max_queue=3), hold(head, "predict")
    lines = [http.client.HTTPConnection("127.0.0.1", client.base_url.port) for _ in range(4)]
    for line in lines:  # the first reaches the model, and the others fill the queue
        line.request("POST", "/predict", json.dumps({"inputs": rows[:1]}))
        assert gate.reached.wait(60)
    client.wait_for("waiting_inputs", 3)
    for line in lines:
        line.close()
    client.wait_for("requests_total", 4, status="499")
    asked = client.ask_later(rows[:3])
    client.wait_for("waiting_inputs", 3)
    gate.opened.set()
    assert (values(asked.result()), gate.sizes) == ([0, 1, 2], [1, 3])
    assert client.metric("requests_total", status="200") == 1
    assert client.get("/drift").json()["inputs"] == 3


def test_a_refusal_reaches_a_client_that_sends_all_before_it_reads(serve, head):
    port, body = serve(head, token="sesame", max_body=1000).base_url.port, b" " * 2**24
    for path, token, sent, status in (
        ("/predict", "sesame", body, 413),
        ("/predict", "sesame", iter([body]), 413),
        ("/predict", "wrong", body, 401),
        ("/predicts", "sesame", body, 404),
        ("/health", "sesame", body, 405),
    ):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as line:
            headers = {"Authorization": f"Bearer {token}", "Connection": "close"}
            line.request("POST", path, sent, headers)
            response = line.getresponse()
            assert (response.status, list(json.load(response))) == (status, ["detail"])


def test_a_refused_body_is_not_awaited_for_ever(serve, head):
    port = serve(head, max_body=10, upload_seconds=0.05).base_url.port
    with socket.create_connection(("127.0.0.1", port), timeout=60) as line:
        line.sendall(b"POST /predict HTTP/1.0\r\nContent-Length: 99\r\n\r\n")
        assert line.makefile("rb").read().startswith(b"HTTP/1.1 413")


def test_the_queue_is_bounded_in_bytes_too(serve, hold, head, rows, monkeypatch):
    monkeypatch.setattr("natpn_head.serving.service.QUEUED_BODIES", 1)
    client, gate = serve(head, max_body=1000), hold(head, "predict")
    client.ask_later(rows[:1])
    assert gate.reached.wait(60)
    waiting = client.ask_later(rows[:4])
    client.wait_for("waiting_inputs", 4)
    assert client.ask(rows[:4]).status_code == 429
    gate.opened.set()
    assert waiting.result().status_code == client.ask(rows[:4]).status_code == 200


def test_an_oversized_body_is_refused_before_it_ends(serve, head, rows):
    client = serve(head, max_body=1000, max_queue=3)
    body = json.dumps({"inputs": rows[:1]}).encode()
    for size, status in ((1000, 200), (1001, 413), (3_000_000, 413)):
        padded = body.ljust(size)
        for content in (padded, iter([padded[:600], padded[600:]])):  # whole, and in chunks
            assert client.post("/predict", content=content).status_code == status
    assert status_of_unfinished(client, "Content-Length: 99999999999") == 413
    chunk = b"258\r\n" + b" " * 600 + b"\r\n"
    assert status_of_unfinished(client, "Transfer-Encoding: chunked", 2 * chunk) == 413
    too_many = client.ask(rows[:4])
    assert (too_many.status_code, "--max-queue" in too_many.json()["detail"]) == (413, True)


def test_a_stalled_upload_is_given_up(serve, head):
    assert status_of_unfinished(serve(head, upload_seconds=0.05), "Content-Length: 9") == 408


def test_every_refusal_is_json_that_names_the_cause(serve, head, rows):
    client = serve(head)
    for body, cause in {
        b"": "not JSON",
        b'{"inputs": [': "not JSON",
        b'{"inputs": ["\xff"]}': "not JSON",
        b"[" * 100_000: "not JSON",
        b"[[1, 2]]": "no list of inputs",
        b'{"inputs": "a"}': "no list of inputs",
        b'{"inputs": [], "explian": true}': "'explian' is unknown",
        b'{"inputs": [], "\\ud83d": true}': "is unknown",
        b'{"inputs": [], "explain": "no"}': "true or false",
    }.items():
        response = client.post("/predict", content=body)
        assert (response.status_code, cause in response.json()["detail"]) == (422, True)
    assert client.get("/predict").json() == {"detail": "Method Not Allowed"}
    assert client.get("/nothing").json() == {"detail": "Not Found"}
    for encoding in ("utf-8-sig", "utf-16"):  # as Windows saves a file for curl
        body = json.dumps({"inputs": rows[:2]}).encode(encoding)
        assert values(client.post("/predict", content=body)) == [0, 1]


@pytest.mark.parametrize(
    "broken", ["natpn_head.predictor.predict", "natpn_head.serving.service.parse_body"]
)
def test_a_failure_is_json_and_the_server_goes_on(broken, serve, head, rows, monkeypatch):
    client = serve(head)
    with monkeypatch.context() as patch:
        patch.setattr(broken, lambda *_: 1 / 0)
        failed = client.post("/predict", json={"inputs": rows[:1]}, headers={"Connection": "close"})
    assert (failed.status_code, "log" in failed.json()["detail"]) == (500, True)
    assert values(client.ask(rows[:2])) == [0, 1]
    assert client.metric("requests_total", status="500") == 1


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def test_a_back_end_that_fails_is_not_the_clients_fault(serve, head, rows, monkeypatch):
    monkeypatch.setattr(head, "drift", raising(BackendError("No memory.")))
    client = serve(head)
    assert (client.ask(rows).status_code, client.get("/drift").status_code) == (200, 500)
    for error, status in ((ValueError("No good."), 422), (BackendError("No memory."), 500)):
        monkeypatch.setattr(head, "predict", raising(error))
        assert client.ask(rows[:1]).status_code == status


def test_health_fails_while_the_model_answers_nothing(serve, head, rows, monkeypatch):
    client, predict = serve(head), head.predict
    assert client.ask(rows[:1]).status_code == 200
    with monkeypatch.context() as patch:
        patch.setattr(head, "predict", lambda x, **_: predict(x) if len(x) == 1 else 1 / 0)
        assert (client.ask(rows[:2]).status_code, client.get("/health").status_code) == (500, 200)
        patch.setattr(head, "predict", raising(RuntimeError("The device is lost.")))
        assert (client.ask(rows[:1]).status_code, client.head("/health").status_code) == (500, 503)
        assert "Restart" in client.get("/health").json()["detail"]
    assert client.get("/health").status_code == 200


def test_health_fails_if_the_first_request_breaks_the_device(serve, head, rows, monkeypatch):
    client, lost = serve(head), raising(RuntimeError("The device is lost."))
    monkeypatch.setattr(head, "predict", lost)
    monkeypatch.setattr(torch.Tensor, "item", lost)
    assert (client.ask(rows[:1]).status_code, client.get("/health").status_code) == (500, 503)


def test_the_token(serve, head, rows):
    client = serve(head, token="sésame\n")
    for header in (b"Bearer", b"Bearer sesame", "Basic sésame".encode(), b"Bearer \xff", b""):
        client.headers = {"Authorization": header} if header else {}
        for response in (client.ask(rows[:1]), client.get("/metrics"), client.get("/drift")):
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert status_of_unfinished(client, "Content-Length: 100") == 401
    assert client.get("/health").status_code == 200
    assert client.get("/openapi.json").json()["paths"]["/predict"]["post"]["security"]
    client.headers = {"Authorization": "bearer sésame".encode()}
    assert values(client.ask(rows[:2])) == [0, 1]
    assert client.metric("requests_total", status="401") == 6


def test_health_and_openapi(serve, head, rows):
    client = serve(head)
    assert client.get("/health").json() == {
        "status": "ok",
        "task": "classification",
        "inputs": "features",
        "guarantees": {"false_alarm": 0.05, "max_error": None},
    }
    paths = client.get("/openapi.json").json()["paths"]
    assert set(paths) == {"/predict", "/drift", "/metrics", "/health"}
    route = paths["/predict"]["post"]
    asked, given = (
        part["content"]["application/json"]["schema"]
        for part in (route["requestBody"], route["responses"]["200"])
    )
    assert asked["properties"]["inputs"]["items"] == {"type": "array", "items": {"type": "number"}}
    record = client.ask(rows[:1], explain=True).json()[0]
    assert set(given["items"]["properties"]) == {*record, "truncated", "items", "location"}


def test_probes_and_scrapers_get_what_they_ask_for(serve, head):
    client = serve(head)
    assert [client.head(path).status_code for path in ("/health", "/metrics")] == [200, 200]
    for kind in ("text/plain; version=0.0.4", "application/openmetrics-text; version=1.0.0"):
        scraped = client.get("/metrics", headers={"Accept": kind})
        assert scraped.headers["content-type"].startswith(kind)
        assert scraped.text.endswith("# EOF\n") == ("openmetrics" in kind)
    for status in ("200", "401", "408", "413", "422", "429", "499", "500"):
        assert client.metric("requests_total", status=status) == 0


def test_metrics_count_decisions_and_time(serve, head, rows):
    client, inputs = serve(head), [*rows[:30], *[[90] * 8] * 5]
    for sent in (inputs[:20], inputs[20:], ["bad"]):
        client.ask(sent)
    for decision in ("accept", "unfamiliar", "ambiguous"):
        count = head.predict(inputs).decision.count(decision)
        assert client.metric("decisions_total", decision=decision) == count
    assert [client.metric("requests_total", status=x) for x in ("200", "422")] == [2, 1]
    assert client.metric("request_seconds_count") == 2
    assert client.metric("request_seconds_sum") > 0


def test_drift_is_of_the_latest_inputs(serve, head, rows):
    client, moved = serve(head, drift_window=100), (torch.tensor(rows[:100]) + 2).tolist()
    assert client.get("/drift").status_code == 409
    assert math.isnan(client.metric("drift_drifted"))
    for sent, has_drifted in ((moved, True), (rows, False)):
        client.ask(sent)
        found, expected = client.get("/drift").json(), head.drift(sent[-100:], progress=False)
        assert found == {"inputs": 100, **expected.to_records()[0], "signals": expected.signals}
        assert found["drifted"] == client.metric("drift_drifted") == has_drifted
        assert client.metric("drift_accuracy") == expected.accuracy.value


def test_what_drift_keeps_is_bounded(serve, head, rows, monkeypatch):
    off = serve(head, drift_window=0)
    assert (off.ask(rows).status_code, off.get("/drift").status_code) == (200, 409)
    monkeypatch.setattr(recent, "MAX_BYTES", 100 * 8 * 8)
    client = serve(head)
    client.ask(rows)
    assert 20 < client.get("/drift").json()["inputs"] <= 100


def test_drift_stalls_nothing_and_scrapes_seldom_start_it(serve, hold, head, rows):
    gate = hold(head, "drift")
    client = serve(head)
    client.ask(rows[:50])
    assert math.isnan(client.metric("drift_p_value"))
    assert gate.reached.wait(60)
    assert values(client.ask(rows[:2])) == [0, 1]
    reports = [client.threads.submit(client.get, "/drift") for _ in range(3)]
    gate.opened.set()
    assert [report.result().json()["inputs"] for report in reports] == [52] * 3
    client.ask(rows[:1])
    assert client.metric("drift_p_value") == reports[0].result().json()["p_value"]
    assert gate.sizes == [50, 52]
