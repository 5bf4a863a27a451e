"""On a local Ray with two workers, `predict` and `fit` give what they give in one process."""

import io
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from local_ray import local_ray
from pyarrow import parquet
from samples import (
    QUIET,
    TASKS,
    assert_same,
    blobs,
    mlp,
    pictures,
    sentences,
    task_data,
    text_model,
    tokenizer,
    vision_model,
)
from torch.utils import backend_registration

import natpn_head as natpn
import natpn_head.ray
from natpn_head.backends import BackendError
from natpn_head.ray import data as sources
from natpn_head.ray import pool

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module", autouse=True)
def ray():
    with local_ray(cpus=2) as started:
        yield started


@pytest.fixture
def in_this_process(monkeypatch):
    """A worker takes seconds to start, so the tests of what it does with a table call it here."""

    def in_workers(tables, worker, model, arguments, *_):
        call = worker(SimpleNamespace(open=lambda: model), *arguments)
        found = [call(table) for table in tables]
        found = [x for each in found for x in ([each] if isinstance(each, pa.Table) else each)]
        whole = pa.concat_tables(found)
        return SimpleNamespace(
            iter_batches=lambda **_: found,
            whole=whole,
            write_parquet=partial(parquet.write_to_dataset, whole),
        )

    monkeypatch.setattr(sources.Files, "dataset", lambda self, names=None: self.tables(names))
    monkeypatch.setattr(pool, "in_workers", in_workers)


def write(folder, columns, files=3):
    table = pa.table(columns)
    for number, rows in enumerate(np.array_split(np.arange(len(table)), files)):
        parquet.write_table(table.take(rows), folder / f"{number}.parquet")
    return folder


def write_named(path, x, numbers, names):
    """As Hugging Face writes classes: numbers in the column, and names in the metadata."""
    data = datasets.Dataset.from_dict({"features": list(x.numpy()), "label": numbers})
    data.cast_column("label", datasets.ClassLabel(names=names)).to_parquet(path)


def as_png(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def assert_records(found, prediction):
    for ours, record in zip(found, prediction.to_records(), strict=True):
        for name, value in record.items():
            is_real = np.asarray(value).dtype.kind == "f"
            assert ours[name] == (pytest.approx(value, 1e-3, 1e-3) if is_real else value)


def assert_same_fit(ours, theirs, inputs):
    first, second = (model._state().memory.kept.table.tensors() for model in (ours, theirs))
    torch.testing.assert_close(first, second, atol=1e-4, rtol=1e-2)
    assert_same(ours.predict(inputs), theirs.predict(inputs))
    assert ours.predict(inputs).decision == theirs.predict(inputs).decision


def test_a_worker_is_killed_and_every_row_comes_once(ray, tmp_path, monkeypatch):
    log, driver = tmp_path / "log", os.getpid()

    class Fragile(torch.nn.Identity):
        """Notes each copy of itself and each pass. One worker dies in its sixth pass."""

        passes = 0

        def __setstate__(self, state):
            self.__dict__.update(state)
            self.note("loaded")

        def note(self, word):
            if os.getpid() != driver:
                with log.open("a") as file:
                    file.write(f"{word} {os.getpid()}\n")

        def forward(self, x):
            self.note("pass")
            self.passes += os.getpid() != driver
            if self.passes == 6 and (victim := tmp_path / "victim").exists():
                victim.unlink()
                self.note("killed")
                os.kill(os.getpid(), 9)
            return x

    (tmp_path / "victim").touch()
    (folder := tmp_path / "rows").mkdir()
    model = natpn.attach(torch.nn.Sequential(Fragile(), *mlp(8))).fit(*blobs(), **QUIET)
    x = blobs(2000, seed=1)[0]
    monkeypatch.setattr(pool, "MEDIA_ROWS", 100)
    write(folder, {"row": range(2000), "features": list(x.numpy())})
    natpn_head.ray.predict(model, folder, workers=2, num_cpus=0.5).write_parquet(
        str(tmp_path / "out")
    )
    found = parquet.read_table(tmp_path / "out").to_pylist()
    assert [record["row"] for record in found] == list(range(2000))
    assert_records(found, model.predict(x))
    events = pd.read_csv(log, sep=" ", names=["word", "process"]).groupby("word")["process"]
    assert len(events.get_group("killed")) == 1
    assert events.get_group("pass").nunique() >= 2
    assert events.get_group("loaded").is_unique


@pytest.mark.slow
def test_fit_on_a_dataset_of_pictures(ray, monkeypatch):
    """It asks for as many workers as there are cores, which must not starve Ray's own tasks."""
    images, labels = pictures(90)
    files, ids = list(map(as_png, images)), [f"p{row}" for row in range(90)]
    groups, backbone = [row // 2 for row in range(90)], vision_model()
    table = pa.table({"image": files, "Label": labels, "name": ids, "camera": groups})
    data = ray.data.from_arrow([table[:50], table[50:]])
    monkeypatch.setattr(pool, "MEDIA_ROWS", 16)
    ours = natpn.attach(backbone)
    assert natpn_head.ray.fit(ours, data, groups="camera", ids="name", workers=2, **QUIET) is ours
    theirs = natpn.attach(backbone).fit(files, labels, groups=groups, ids=ids, **QUIET)
    assert ours._state().shift is not None
    assert ours._state().memory.kept.table.layers is not None
    assert_same_fit(ours, theirs, pictures(9, seed=1)[0])
    assert not data.context.execution_options.preserve_order


@pytest.mark.usefixtures("in_this_process")
class TestTables:
    @pytest.mark.parametrize("task", TASKS)
    def test_every_task(self, task, tmp_path):
        x, y = task_data(task, 90)
        write(tmp_path, {"features": list(x.numpy()), "target": y.tolist()})
        head = natpn_head.ray.fit(natpn.NatPNHead(task), tmp_path, labels="target", **QUIET)
        assert_same_fit(head, natpn.NatPNHead(task).fit(x, y.tolist(), **QUIET), x)
        assert_records(natpn_head.ray.predict(head, tmp_path).whole.to_pylist(), head.predict(x))

    def test_named_features_and_strays(self, tmp_path):
        x, y = blobs(width=3)
        frame = pd.DataFrame(x.numpy(), columns=["age", "load", "value"])
        strays, saved = frame[["load", "value", "age"]][:30] + 9, tmp_path / "head"
        (folder := tmp_path / "rows").mkdir()
        write(folder, frame.assign(label=y.numpy(), key=range(300)))
        head = natpn_head.ray.fit(natpn.NatPNHead(), folder, ids="key", unfamiliar=strays, **QUIET)
        local = natpn.NatPNHead().fit(frame, y, unfamiliar=strays, **QUIET)
        assert_same_fit(head, local, strays)
        head.save_pretrained(saved)
        for column in (None, ["value", "age", "load"]):
            found = natpn_head.ray.predict(saved, folder, column=column).whole
            assert_records(found.to_pylist(), local.predict(frame))
            assert found["input_value"].to_pylist() == frame["value"].tolist()

    def test_pairs_of_texts_and_an_unreadable_row(self, tmp_path):
        texts, labels = sentences()
        columns, backbone = {"text": texts, "text_pair": sentences(seed=1)[0]}, text_model()
        ours, theirs = (natpn.attach(backbone, processor=tokenizer()) for _ in range(2))
        natpn_head.ray.fit(ours, write(tmp_path, columns | {"label": labels}), **QUIET)
        assert_same_fit(ours, theirs.fit(columns, labels, **QUIET), texts)
        texts[40], texts[41] = None, "tea " * 99
        write(tmp_path, {"text": texts, "label": labels})
        found = natpn_head.ray.predict(ours, tmp_path).whole.to_pylist()
        bad = found.pop(40)
        assert (bad["decision"], bad["value"]) == ("unreadable", None)
        assert bad["error"].startswith("This input is None")
        assert [row for row, record in enumerate(found) if record["truncated"]] == [40]
        assert_records(found, ours.predict(texts[:40] + texts[41:]))
        with pytest.raises(ValueError, match="Row 40: This input is None"):
            natpn_head.ray.fit(ours, tmp_path, **QUIET)
        assert_same_fit(ours, theirs, texts[:9])

    def test_a_label_per_word(self, tmp_path):
        words, backbone = [text.split() for text in sentences(40)[0]], text_model()
        tags = [["long" if len(word) > 3 else "short" for word in row] for row in words]
        ours, theirs = (natpn.attach(backbone, processor=tokenizer()) for _ in range(2))
        natpn_head.ray.fit(ours, write(tmp_path, {"tokens": words, "labels": tags}), **QUIET)
        assert_same_fit(ours, theirs.fit(words, tags, **QUIET), words)
        found = natpn_head.ray.predict(ours, tmp_path).whole.to_pylist()
        # File by file, as a worker runs them: other batches round otherwise, which can move a rank.
        for rows in (slice(14), slice(14, 27), slice(27, None)):
            assert_records(found[rows], theirs.predict(words[rows]))

    def test_a_kept_classifier_needs_no_labels(self, tmp_path):
        x, backbone = blobs()[0], mlp(8)
        ours, theirs = (natpn.attach(backbone, keep_classifier=True) for _ in range(2))
        natpn_head.ray.fit(ours, write(tmp_path, {"features": list(x.numpy())}), **QUIET)
        assert_same_fit(ours, theirs.fit(x, **QUIET), x)

    def test_numbered_classes_get_their_names(self, tmp_path):
        (x, y), names = blobs(90), ["owl", "cat", "dog"]
        write_named(tmp_path / "0.parquet", x, y.tolist(), names)
        head = natpn_head.ray.fit(natpn.NatPNHead(), tmp_path, **QUIET)
        assert_same_fit(head, natpn.NatPNHead().fit(x, [names[i] for i in y], **QUIET), x)
        write_named(tmp_path / "1.parquet", x[:2], [0, -1], names)
        with pytest.raises(ValueError, match="row 91 is missing"):
            natpn_head.ray.fit(head, tmp_path, **QUIET)
        write_named(tmp_path / "1.parquet", x[:2], [0, 1], sorted(names))
        with pytest.raises(ValueError, match="number the classes of 'label' differently"):
            natpn_head.ray.fit(head, tmp_path, **QUIET)

    @pytest.mark.parametrize("numbers", [[0, 1, 2], [-1] * 3])
    def test_a_kept_classifier_takes_numbered_classes_or_none(self, numbers, tmp_path):
        x, backbone = blobs(90)[0], mlp(8)
        write_named(tmp_path / "0.parquet", x, numbers * 30, ["owl", "cat", "dog"])
        ours, theirs = (natpn.attach(backbone, keep_classifier=True) for _ in range(2))
        theirs.fit(x, None if -1 in numbers else numbers * 30, **QUIET)
        assert_same_fit(natpn_head.ray.fit(ours, tmp_path, **QUIET), theirs, x)

    def test_a_workers_own_failure_is_no_unreadable_row(self, tmp_path, monkeypatch):
        (images, labels), (x, y) = pictures(30), blobs(60)
        paths = [str(tmp_path / f"{row}.png") for row in range(30)]
        for image, path in zip(images, paths, strict=True):
            image.save(path)
        (folder := tmp_path / "rows").mkdir()
        write(folder, {"image": paths, "features": list(x[:30].numpy())})
        seeing = natpn.attach(vision_model()).fit(images, labels, **QUIET)
        fast = natpn.attach(mlp(8), backend="onnx").fit(x, y, **QUIET)
        in_workers = pool.in_workers

        def on_another_machine(data, worker, model, *others):
            for path in paths:
                Path(path).unlink(missing_ok=True)
            return in_workers(data, worker, model.double() if model is fast else model, *others)

        monkeypatch.setattr(pool, "in_workers", on_another_machine)
        with pytest.raises(ValueError, match=r"0\.png"):
            natpn_head.ray.predict(seeing, folder, column="image")
        with pytest.raises(BackendError, match="float64"):
            natpn_head.ray.predict(fast, folder, column="features")

    def test_the_manuals_example(self, tmp_path, monkeypatch, capsys):
        root = Path(__file__).parents[1]
        monkeypatch.chdir(tmp_path)
        for name, part in {"train": "train", "traffic": "test"}.items():
            Path(name).mkdir()
            write(Path(name), pd.read_csv(root / "examples" / "tickets" / f"{part}.csv"))
        names, page = {}, (root / "docs" / "ray.md").read_text("utf-8")
        for block in re.findall(r"```py\n(.*?)```", page, re.DOTALL):
            exec(block, names)
        assert capsys.readouterr().out == re.search(r"```text\n(.*?)```", page, re.DOTALL)[1]
        found = parquet.read_table("predictions").to_pylist()
        assert_records(found, names["model"].predict([row["text"] for row in found]))

    def test_labels_never_meet_other_rows(self, tmp_path, monkeypatch):
        x, y = blobs(100)
        write(tmp_path, {"features": list(x.numpy()), "label": y.numpy()})
        for order in (slice(None, None, -1), slice(2)):
            monkeypatch.setattr(
                sources.Files, "dataset", lambda self, names, o=order: list(self.tables(names))[o]
            )
            with pytest.raises(ValueError, match="data changed"):
                natpn_head.ray.fit(natpn.NatPNHead(), tmp_path, **QUIET)


@pytest.mark.slow
def test_a_dataset_keeps_the_names_of_its_classes(ray, tmp_path):
    x, y = blobs(60)
    write_named(tmp_path / "0.parquet", x, y.tolist(), ["owl", "cat", "dog"])
    data = ray.data.read_parquet(str(tmp_path))
    head = natpn_head.ray.fit(natpn.NatPNHead(), data, workers=1, **QUIET)
    assert head.predict(x[:3]).value == ["owl", "cat", "dog"]


def test_a_back_end_for_the_cpu_is_not_sent_to_a_gpu(tmp_path):
    x, y = blobs(60)
    write(tmp_path, {"features": list(x.numpy())})
    model = natpn.attach(mlp(8), backend="onnx").fit(x, y, **QUIET)
    with pytest.raises(BackendError, match="Leave num_gpus out"):
        natpn_head.ray.predict(model, tmp_path, num_gpus=1)


@pytest.mark.slow
@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot register a device that is written in Python",
)
def test_a_model_on_a_gpu_reaches_workers_without_one():
    command = [sys.executable, Path(__file__).with_name("devices") / "sending.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_a_mistake_is_named_before_any_worker_starts(tmp_path):
    head = natpn.NatPNHead().fit(*blobs(), **QUIET)
    with pytest.raises(ValueError, match="no rows"):
        natpn_head.ray.predict(head, tmp_path)
    write(tmp_path, {"a": [[1.0, 2.0]] * 3, "b": ["x", "y", None]})
    for options, message in (
        ({}, "Name them with column="),
        ({"column": "c"}, "no column 'c'; it has 'a', 'b'"),
        ({"column": "a"}, "2 wide"),
        ({"workers": 0}, "workers=0"),
        ({"backend": "onnx"}, "Give it to attach or load"),
        ({"column": "a", "batch_size": 0}, "batch_size=0"),
    ):
        with pytest.raises(ValueError, match=message):
            natpn_head.ray.predict(head, tmp_path, **options)
    for options, message in (({"column": "a"}, "labels are missing"), ({"labels": "b"}, "row 2")):
        with pytest.raises(ValueError, match=message):
            natpn_head.ray.fit(head, tmp_path, **options)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        natpn_head.ray.predict(head, tmp_path / "none")
    with pytest.raises(ValueError, match="is a list"):
        natpn_head.ray.predict(head, [1])
