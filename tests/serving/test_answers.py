import base64
import io

import pytest
import soundfile
from answerers import inputs_of, unjudged

pytestmark = pytest.mark.filterwarnings("ignore:Without references")


def as_sent(item):
    if isinstance(item, str | dict):
        return item
    file = io.BytesIO()
    if hasattr(item, "save"):
        item.save(file, "PNG")
    else:
        soundfile.write(file, item, 16000, "FLOAT", format="WAV")
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize("name", ["gpt2", "spans", "entities", "ctc", "trocr", "detr"])
def test_each_kind_answers_as_in_python(name, serve):
    model, inputs = unjudged(name), inputs_of(name, 3)
    truth, client = model.predict(inputs).to_records(), serve(model)
    for fields in ({}, {"explain": True}):
        found = client.ask(list(map(as_sent, inputs)), **fields).json()
        for ours, theirs in zip(found, truth, strict=True):
            assert ours["confidence"] == pytest.approx(theirs["confidence"], abs=1e-4)
            assert [x["location"] for x in ours.get("items", [])] == [
                list(x["location"]) for x in theirs.get("items", [])
            ]
    assert client.get("/openapi.json").status_code == 200


def test_chats_given_answers_and_a_prompt_past_the_window(serve):
    client, chat = serve(unjudged("gpt2")), [{"role": "user", "content": "tea cake"}]
    found = client.ask([chat, {"prompt": chat, "answer": "moon"}]).json()
    assert [x["value"] for x in found] == [unjudged("gpt2").predict(chat).value[0], "moon"]
    for bad, message in [("tea " * 99, "window is 40"), ([{"role": "user"}], "Give a string")]:
        refusal = client.ask(["tea", bad])
        assert refusal.status_code == 422
        assert message in refusal.text
