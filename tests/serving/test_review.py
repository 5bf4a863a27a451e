"""The review loop through its routes: the log, labels, Apply, versions and forgetting."""

import base64
import contextlib
import itertools
import json
import subprocess
import sys
import threading
import time
from collections import Counter

import answerers
import httpx
import numpy as np
import pytest
from samples import QUIET, blobs, task_data

import natpn_head as natpn
from natpn_head.cli import main
from natpn_head.desk.log import DAY, Caps, Entry, Log

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = ["card", "fee", "login", "travel"]
ME = {"labeller": "me"}


def traffic(rows, seed, classes=4):
    x, y = blobs(rows, classes=classes, seed=seed, gap=9.0)
    return x.tolist(), [NAMES[i] for i in y]


def router():
    return natpn.NatPNHead().fit(*traffic(150, 0, classes=3), **QUIET)


def sent(client, rows=80, seed=1, **fields):
    """Sends traffic, and gives each answer's record with its true label, by id."""
    x, y = traffic(rows, seed)
    return {
        own["id"]: own | {"truth": label}
        for own, label in zip(client.ask(x, **fields).json(), y, strict=True)
    }


def teach_travel(client, records):
    ids = [name for name, own in records.items() if own["truth"] == "travel"]
    client.do("mark", ids=ids, label="travel", new=True, **ME)
    offer = client.do("apply")
    return offer, client.do("accept", proposal=offer["proposal"])["name"]


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code or 0


def test_without_the_flag_nothing_has_an_id_and_there_is_no_page(serve):
    client = serve(router())
    assert "id" not in client.ask(traffic(1, 1)[0]).json()[0]
    assert client.get("/review").status_code == client.post("/feedback").status_code == 404


def test_the_log_keeps_the_refused_and_feedback_reaches_the_others(review):
    client = review(router())
    records = sent(client)
    client.desk.flush()
    refused = {name for name, own in records.items() if own["decision"] != "accept"}
    assert set(client.desk.log.entries(records)) == refused
    accepted = next(iter(records.keys() - refused))
    assert client.post("/feedback", json={"id": accepted, "label": "fee"}).status_code == 200
    assert client.desk.log.entries([accepted])[accepted].label == "fee"
    assert client.post("/feedback", json={"id": "absent", "label": "fee"}).status_code == 404
    version = client.get("/health").json()["version"]
    assert {own["version"] for own in records.values()} == {version}
    assert {"/feedback", "/forget"} < set(client.get("/openapi.json").json()["paths"])
    assert client.get("/absent").headers["Natpn-Version"] == version


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"label": "Log in"}, 409, "Did you mean 'login'"),
        ({"label": ["fee"]}, 422, "one class"),
        ({"label": "a\0b", "new": True}, 422, "printable"),
        ({}, 422, '"label"'),
        ({"label": "fee", "lable": 1}, 422, "unknown field"),
    ],
)
def test_a_label_that_is_no_class_is_refused(review, body, status, message):
    client = review(router())
    reply = client.post("/feedback", json={"id": next(iter(sent(client, 4))), **body})
    assert (reply.status_code, message in reply.json()["detail"]) == (status, True)
    assert client.get("/review/state").json()["waiting"] == 0


def test_inputs_come_in_the_order_of_select_and_never_to_two_people(review):
    client, (x, _) = review(model := router()), traffic(80, 1)
    records = client.ask(x + x).json()
    client.do("next", **ME)
    client.until("/review/state", lambda state: not state["is_ranking"])
    client.desk.rank()
    client.until("/review/state", lambda state: not state["is_ranking"])
    refused = [item for item, own in zip(x, records, strict=False) if own["decision"] != "accept"][
        ::-1
    ]
    items = {own["id"]: item for own, item in zip(records, x + x, strict=True)}
    client.do("mark", ids=[mine := client.do("next", **ME)["id"]], mark="skip", **ME)
    cards = [client.do("next", labeller=name) for name in ("a", "b", "c", "a")]
    wanted = [refused[row] for row in model.select(refused, 100) if refused[row] != items[mine]]
    assert [items[card["id"]] for card in cards] == [*wanted[:3], wanted[0]]
    client.do("mark", ids=[cards[0]["id"]], label="fee", labeller="a")
    assert (
        client.post(
            "/review/mark", json={"ids": [cards[0]["id"]], "label": "card", **ME}
        ).status_code
        == 409
    )
    assert client.do("undo", labeller="a") == {"undone": 1}
    assert client.do("next", labeller="a")["id"] == cards[0]["id"]


def test_apply_shows_the_change_then_swaps_and_goes_back(review, tmp_path):
    client, new = review(router()), traffic(4, 5)[0][3:]
    first, records = client.get("/health").json()["version"], sent(client, 160)
    (topic,) = client.until("/review/topics", lambda found: found["topics"])["topics"]
    ids = [member["id"] for member in topic["members"]]
    assert {records[name]["truth"] for name in ids} == {"travel"}
    client.do("mark", ids=ids, label="travel", new=True, **ME)
    offer = client.do("apply")
    assert offer["changes"][0] == f"New classes: travel ({len(ids)} rows)."
    assert "from 0.0% to 100.0%" in offer["changes"][2]
    assert client.ask(new).json()[0]["version"] == first
    second = client.do("accept", proposal=offer["proposal"])["name"]
    assert [client.ask(new).json()[0][name] for name in ("value", "version")] == ["travel", second]
    assert natpn.load(tmp_path / "head").classes == NAMES
    assert client.get("/review/state").json()["waiting"] == 0
    assert client.do("rollback")["name"] == client.ask(new).json()[0]["version"] == first
    assert client.get("/review/state").json()["waiting"] == len(ids)
    assert (
        command("versions", tmp_path / "head", "--review", tmp_path / "log", "--use", second) == 0
    )
    client.until("/health", lambda found: found["version"] == second)


def test_an_undone_label_never_reaches_a_version(review):
    client = review(router())
    client.do("mark", ids=list(sent(client))[3::4], label="travle", new=True, **ME)
    offer = client.do("apply")
    client.do("undo", **ME)
    assert client.post("/review/accept", json={"proposal": offer["proposal"]}).status_code == 409
    assert "travle" not in client.get("/review/state").json()["classes"]


def test_a_head_saved_from_outside_is_served_unless_it_is_another_kind(review, tmp_path):
    client = review(model := router())
    model.rename_labels({"card": "cards"}).save_pretrained(tmp_path / "head")
    state = client.until("/review/state", lambda state: "cards" in state["classes"])
    assert [own["note"] for own in state["versions"]] == ["Saved from outside", "The first version"]
    natpn.NatPNHead("regression").fit(*task_data("regression")).save_pretrained(tmp_path / "head")
    assert (
        "another task" in client.until("/review/state", lambda state: state["alerts"])["alerts"][0]
    )
    assert client.ask(traffic(1, 1)[0]).json()[0]["value"] == "cards"


def test_each_answer_is_of_one_version_during_swaps(review):
    client, (x, _) = review(router()), traffic(8, 7)
    first, second = client.get("/health").json()["version"], teach_travel(client, sent(client))[1]
    replies, is_over = [], threading.Event()

    def ask():
        while not is_over.is_set():
            replies.append(client.ask(x))

    clients = [client.threads.submit(ask) for _ in range(4)]
    for name in (first, second, first):
        client.do("rollback", version=name)
        count = len(replies)
        client.until("/health", lambda _, count=count: len(replies) > count + 8)
    is_over.set()
    assert [own.exception() for own in clients] == [None] * 4
    seen = {
        (reply.headers["Natpn-Version"], own["version"], own["value"] == "travel")
        for reply in replies
        for own in reply.json()[3::4]
    }
    assert seen == {(first, first, False), (second, second, True)}


def test_the_sample_calibrates_and_is_never_trained_on(review, tmp_path):
    client = review(router(), sample=0.5)
    records, checked = sent(client, 400), []
    assert client.get("/review/state").json()["labels_lacking"] == 19
    for _ in range(90):
        checked.append(name := client.do("next", source="sample", **ME)["id"])
        client.do("mark", ids=[name], label=records[name]["truth"], new=True, **ME)
    hard = client.do("next", source="hard", **ME)
    assert not hard["is_sampled"]
    # Feedback on the rest of the sample comes where people chose to give it.
    volunteered = [x.id for x in client.desk.log.entries(records).values() if x.lot and not x.mark][
        :9
    ]
    for name in volunteered:
        client.post("/feedback", json={"id": name, "label": "fee"})
    outside = [
        x.id for x in client.desk.log.open_entries(999) if records[x.id]["truth"] == "travel"
    ]
    client.do("mark", ids=outside, label="travel", **ME)
    offer = client.do("apply", max_error=0.1)
    assert offer["changes"][1].startswith("On 9")
    client.do("accept")
    assert client.get("/health").json()["guarantees"] == {"false_alarm": 0.05, "max_error": 0.1}
    model = natpn.load(tmp_path / "head")
    assert {row.id for row in model.audit()} == {*range(150), *outside}
    assert len(model._head.calibration.evidence) == len(client.desk.log.sample()) < 90 + 9
    assert client.get("/review/state").json()["labels_lacking"] == 0
    assert "At most 10.0% of the accepted" in client.get("/review/health").json()["guarantees"][1]


def test_forgetting_clears_the_log_and_every_version(review, tmp_path):
    client, (x, _) = review(router()), traffic(80, 1)
    records = sent(client, groups=[f"user {row // 4}" for row in range(80)])
    teach_travel(client, records)
    gone = list(records)[3], list(records)[7]
    assert json.dumps(x[3]).encode() in (tmp_path / "log" / "log.sqlite").read_bytes()
    assert (
        client.post("/forget", json={"ids": [gone[0], 5], "groups": ["user 1"]}).json()["versions"]
        == 2
    )
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        traces = [
            *(name.encode() for name in gone),
            json.dumps(x[3]).encode(),
            np.float32(x[7]).tobytes(),
        ]
        assert not [trace for trace in traces if trace in path.read_bytes()], path
    assert client.post("/feedback", json={"id": gone[0], "label": "fee"}).status_code == 404
    client.do("rollback")
    assert command("forget", tmp_path / "head", 6, "--review", tmp_path / "log") == 0
    for folder in (tmp_path / "head", *(tmp_path / "log" / "versions").iterdir()):
        assert {row.id for row in natpn.load(folder).audit()} & {4, 5, 6, *gone} == {4}
    assert client.post("/forget", json={"ids": ["absent"]}).status_code == 404


def test_forgetting_a_sampled_input_takes_it_out_of_the_calibration(review, tmp_path):
    client = review(router(), sample=1.0)
    records = sent(client, 40)
    for name, own in records.items():
        client.post("/feedback", json={"id": name, "label": own["truth"], "new": True})
    client.do("accept", proposal=client.do("apply")["proposal"])
    before = natpn.load(tmp_path / "head")._head.calibration.keys.tolist()
    client.post("/forget", json={"ids": list(records)[:1]}).raise_for_status()
    assert natpn.load(tmp_path / "head")._head.calibration.keys.tolist() == before[1:] != []


def test_suspect_rows_are_corrected_or_dropped(review, tmp_path):
    x, y = traffic(150, 0, classes=3)
    client = review(natpn.NatPNHead().fit(x, ["fee", "login", *y[2:]], **QUIET))
    suspects = client.until("/review/topics", lambda found: not found["is_working"])["suspects"]
    assert {(row["id"], row["suggestion"]) for row in suspects} == {
        ("row:0", "card"),
        ("row:1", "fee"),
    }
    client.do("mark", ids=["row:0"], label="card", **ME)
    client.do("mark", ids=["row:1"], mark="drop", **ME)
    client.do("accept", proposal=client.do("apply")["proposal"])
    labels = {row.id: row.label for row in natpn.load(tmp_path / "head").audit()}
    assert (labels[0], 1 in labels) == ("card", False)


@pytest.mark.parametrize(
    ("task", "typed", "kept"),
    [
        ("regression", "2.5", 2.5),
        ("multilabel", ["1", 2], [1, 2]),
        ("ordinal", "1", 1),
        ("anomaly", "Good", None),
    ],
)
def test_other_tasks_take_their_own_labels(review, task, typed, kept, tmp_path):
    x, y = task_data("regression" if task == "anomaly" else task, 100)
    client = review(natpn.NatPNHead(task).fit(x, None if task == "anomaly" else y, **QUIET))
    client.ask((x[:2] + 9).tolist())
    client.do("mark", ids=[name := client.do("next", **ME)["id"]], label=typed, **ME)
    client.do("mark", ids=[client.do("next", **ME)["id"]], mark="junk", **ME)
    client.do("accept", proposal=client.do("apply")["proposal"])
    model = natpn.load(tmp_path / "head")
    assert {row.id: row.label for row in model.audit()}[name] == kept
    assert len(model._head.memory.kept.strays) == 1


def test_a_models_own_answer_is_marked_right_or_wrong(review, tmp_path):
    inputs = answerers.inputs_of("gpt2", 30)
    client = review(answerers.attached("gpt2").fit(inputs, [True, False] * 15, **QUIET), sample=0)
    name = client.ask(["moon moon star dust " * 4]).json()[0]["id"]
    assert client.post("/feedback", json={"id": name, "label": "maybe"}).status_code == 422
    assert client.post("/feedback", json={"id": name, "label": "wrong"}).status_code == 200
    client.do("accept", proposal=client.do("apply")["proposal"])
    table = natpn.load(tmp_path / "head")._head.memory.kept.table
    assert (len(table), bool(table.targets[-1])) == (31, False)


def test_the_caps_spare_labels_that_await_an_apply(tmp_path):
    log, now = Log(tmp_path), time.time()
    entries = [
        Entry(str(row), "x" * 4000, None, now - DAY * (row < 10) * 9, True) for row in range(900)
    ]
    log.add(entries, Counter())
    log.mark(entries[:1], "label", "applied", None)
    log.mark(entries[1:2], "label", "waiting", None)
    log.trim(Caps(10**6, 2**30, 8), applied=1)
    assert (log.count(), list(log.entries("012"))) == (891, ["1"])
    log.trim(Caps(500, 2**30, 8), applied=1)
    assert (log.count(), sorted(log.entries(["1", "400", "401"]))) == (500, ["1", "401"])
    log.trim(Caps(500, 2**20, 8), applied=1)
    assert 2**20 / 6000 < log.count() < 2**20 / 4000


def test_feedback_stops_counting_as_a_sample_once_its_unlabelled_peers_are_gone(tmp_path):
    log = Log(tmp_path)
    entries = [Entry(str(row), row, None, time.time(), False, lot=row / 100) for row in range(20)]
    log.add(entries, Counter())
    log.mark(entries[:5], "label", "wrong", None)
    assert log.sample() == []
    log.trim(Caps(5, 2**30, 8), applied=0)
    assert (log.sample(), len(log.lessons(0))) == ([], 5)


def test_a_full_disk_stops_the_log_and_not_the_predictions(review):
    client = review(router())
    first = next(iter(sent(client, 4)))
    client.get("/review/health")
    client.desk.log._db.execute("PRAGMA max_page_count = 1")  # SQLite's own "disk is full"
    records = sent(client, 400)
    assert "disk is full" in client.until("/health", lambda found: found["log"] != "ok")["log"]
    assert "not kept" in client.get("/review/state").json()["alerts"][0]
    assert (
        client.post("/review/mark", json={"ids": list(records), "label": "fee", **ME}).status_code
        == 507
    )
    client.desk.log._db.execute("PRAGMA max_page_count = 100000")
    assert client.post("/feedback", json={"id": first, "label": "fee"}).status_code == 200
    sent(client)
    client.until("/health", lambda found: found["log"] == "ok")


def test_the_page_and_its_routes_need_the_token(review):
    client = review(router(), token="sesame")
    routes = [
        ("GET", x)
        for x in ("/review", "/review/page.js", "/review/state", "/review/topics", "/review/health")
    ]
    routes += [
        ("POST", x)
        for x in ("/feedback", "/forget", "/review/next", "/review/apply", "/review/rollback")
    ]
    for headers in ({}, {"Authorization": "Basic " + base64.b64encode(b"sesame:wrong").decode()}):
        assert {client.request(*own, headers=headers).status_code for own in routes} == {401}
    assert client.get("/review", auth=("anyone", "sesame")).status_code == 200
    assert (
        client.get("/review/state", headers={"Authorization": "Bearer sesame"}).status_code == 200
    )


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.example"},
    ],
)
def test_another_site_can_neither_post_nor_read(review, headers):
    client = review(router())
    name = next(iter(sent(client, 4)))
    assert (
        client.post("/feedback", json={"id": name, "label": "fee"}, headers=headers).status_code
        == 403
    )
    assert client.get("/review/state", headers=headers).status_code == 403
    assert "frame-ancestors 'none'" in client.get("/review").headers["Content-Security-Policy"]


def test_review_is_refused_on_an_open_address_without_a_token(tmp_path, capsys):
    assert (
        command("serve", tmp_path, "--review", tmp_path / "log", "--host", "0.0.0.0", "--port", 0)
        == 1
    )
    assert "Set --token" in capsys.readouterr().err
    assert not (tmp_path / "log").exists()


def test_a_dry_run_names_new_classes_and_saves_nothing(tmp_path, capsys):
    router().save_pretrained(tmp_path / "head")
    before, (x, y) = (tmp_path / "head" / "natpn_config.json").read_bytes(), traffic(120, 1)
    lines = [
        ",".join([*"abcdefgh", "label"]),
        *(
            ",".join(map(str, [*row, label]))
            for row, label in zip(x, ["crad", *y[1:]], strict=True)
        ),
    ]
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    assert command("update", tmp_path / "head", tmp_path / "rows.csv", "--dry-run") == 0
    said = capsys.readouterr().out
    assert "New classes: crad (1 row), travel (30 rows)." in said
    assert "On 40 of the new rows" in said
    assert (tmp_path / "head" / "natpn_config.json").read_bytes() == before


@pytest.mark.slow
def test_no_acknowledged_label_is_lost_in_a_kill(tmp_path):
    router().save_pretrained(tmp_path / "head")
    launch = [
        sys.executable,
        "-c",
        "from natpn_head.cli import main; main()",
        "serve",
        tmp_path / "head",
        "--review",
        tmp_path / "log",
        "--port",
        "0",
    ]
    acknowledged, seeds = {}, itertools.count(1)
    for delay in (0.4, 1.1, 2.3):
        with subprocess.Popen(launch, stderr=subprocess.PIPE, text=True) as server:
            address = next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
            with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
                assert client.get("/health").status_code == 200
                threading.Timer(delay, server.kill).start()
                with contextlib.suppress(httpx.TransportError):
                    for x, y in map(traffic, itertools.repeat(8), seeds):
                        for own, label in zip(
                            client.post("/predict", json={"inputs": x}).json(), y, strict=True
                        ):
                            client.post(
                                "/feedback", json={"id": own["id"], "label": label, "new": True}
                            ).raise_for_status()
                            acknowledged[own["id"]] = label
                        client.post("/review/apply")
                        client.post("/review/accept")
    kept = Log(tmp_path / "log").entries(acknowledged)
    assert {name: entry.label for name, entry in kept.items()} == acknowledged != {}
    assert natpn.load(tmp_path / "head").predict(traffic(1, 0)[0]).value == ["card"]
