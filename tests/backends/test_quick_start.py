"""What a new process imports, and what it need not do again."""

import subprocess
import sys

import pytest
from samples import QUIET, sentences, text_model, tokenizer

import natpn_head as natpn
from natpn_head.backends.store import cache_folder
from natpn_head.basics.choices import TASKS
from natpn_head.families import FAMILIES


def imported_by(code, *arguments):
    """The modules that a new process has imported once this code has run, and its standard error."""
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    return set(done.stdout.split()), done.stderr


def test_a_saved_int8_head_answers_without_the_exporter_and_the_cache_holds_no_rows(tmp_path):
    backbone = text_model(hidden_size=64, intermediate_size=128, num_hidden_layers=3)
    model = natpn.attach(backbone, processor=tokenizer(), backend="onnx-int8")
    model.fit(*sentences(90), **QUIET).save_pretrained(tmp_path)
    code = "import natpn_head; print(*natpn_head.load(sys.argv[1]).predict('tea egg soup').value)"
    modules, errors = imported_by(code, tmp_path)
    assert {"food", "onnxruntime"} <= modules, errors
    assert not modules & {"onnx", "onnxscript", "torch.export._trace", "scipy.stats"}

    assert model._runtime._heads[model._head.network][1] is not None
    stored = b"".join(path.read_bytes() for path in cache_folder().iterdir())
    for name, tensor in model._head.network.state_dict().items():
        if len(tensor.flatten()[:4].unique()) > 2:
            assert tensor.flatten()[:4].numpy().tobytes() not in stored, name


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("fit model rows.csv --out head --wrong", "--wrong"),
        ("fit model rows.csv --out head --task classes", "task='classes' is unknown"),
        ("fit model rows.csv --out head --long-texts cut", "long_texts='cut' is unknown"),
        ("fit model rows.csv --out head --max-error 5", "--max-error"),
        ("compare rows.csv --task classes", "task='classes' is unknown"),
        ("calibrate head rows.csv --false-alarm 5", "--false-alarm"),
        ("serve head --backend tpu", "backend='tpu' is unknown"),
    ],
)
def test_a_wrong_flag_is_refused_before_torch_is_imported(arguments, said):
    modules, errors = imported_by("from natpn_head.cli import main; main()", *arguments.split())
    assert said in errors
    assert "typer" in modules
    assert "torch" not in modules


def test_the_command_line_knows_every_task():
    own = {x.task for x in FAMILIES.values() if x.__module__.startswith("natpn_head")}
    assert set(TASKS) == own
