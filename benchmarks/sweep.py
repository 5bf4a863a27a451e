"""Attaches to every timm module and Hugging Face model type, and checks against the model itself."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

import timm
import torch
import transformers
from tables import arguments, markdown, publish
from tiny_models import AUTO_CLASSES, model_types, own_logits, tiny_model

import natpn_head as natpn

WORKS, NOT_BUILT, REFUSED, WRONG, CRASHED = "works", "not built", "refused", "wrong", "crashed"
QUIET = {"progress": False}


class WrongAnswerError(Exception):
    pass


def expect_close(
    ours: torch.Tensor, truth: torch.Tensor, what: str, tolerance: float = 1e-3
) -> None:
    if ours.shape != truth.shape or not (ours - truth).abs().max() <= tolerance * truth.abs().max():
        raise WrongAnswerError(what)


class WithoutInitialising(torch.overrides.TorchFunctionMode):
    """Filling weights takes most of the time, even where they have no storage."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        tensor, name = (
            (args or [(kwargs or {}).get("tensor")])[0],
            getattr(function, "__name__", ""),
        )
        if name.endswith("_") and not name.endswith("__") and getattr(tensor, "is_meta", False):
            return tensor
        return function(*args, **(kwargs or {}))


def smallest_of(module: str) -> str:
    def size(name: str) -> float:
        try:
            with torch.device("meta"), WithoutInitialising():
                return sum(weight.numel() for weight in timm.create_model(name).parameters())
        except Exception:  # a few cannot be built without real tensors
            return float("inf")

    return min(timm.list_models(module=module), key=size)


def check_timm(name: str) -> str:
    torch.manual_seed(0)
    backbone = timm.create_model(name).eval()
    shape = timm.data.resolve_model_data_config(backbone)["input_size"]
    if shape[1] > 256:  # to save time, where the model allows it
        with contextlib.suppress(Exception), torch.no_grad():
            smaller = backbone.pretrained_cfg.get("min_input_size") or (3, 128, 128)
            backbone(torch.randn(1, *smaller))
            shape = smaller
    images = torch.randn(2, *shape) * torch.tensor([1, 2]).view(2, 1, 1, 1)
    model = natpn.attach(backbone).fit(images, [0, 1], **QUIET)
    with torch.no_grad():
        truth = backbone.forward_head(backbone.forward_features(images), pre_logits=True)
    expect_close(model.embed(images, **QUIET), truth, "the latent is not the pre-logits")
    if not model.predict(images[:1], **QUIET).probs.isfinite().all():
        raise WrongAnswerError("the probabilities are not finite")
    return WORKS


def check_hugging_face(kind: str, model_type: str) -> str:
    if (built := tiny_model(kind, model_type)) is None:
        return NOT_BUILT
    backbone, rows = built
    with torch.no_grad():
        truths = [own_logits(backbone, row) for row in rows[:8]]
    model = natpn.attach(backbone, keep_classifier=True).fit(rows, **QUIET)
    values, latents = model.predict(rows, **QUIET).value, model.embed(rows, **QUIET)
    for row, truth, value, latent in zip(rows, truths, values, latents, strict=False):
        if kind == "segmentation":  # predictions are on the latent's grid
            truth = torch.nn.functional.interpolate(
                truth[None], latent.shape[:2], mode="nearest-exact"
            )
            truth = truth[0].movedim(0, -1)
        chosen = truth.gather(-1, _indices(value, model.classes)[..., None])[..., 0]
        if (truth.amax(-1) - chosen).max() > 1e-4 * truth.abs().max():
            raise WrongAnswerError("a predicted label changed")
        alone = model.embed([row], **QUIET)[0]
        expect_close(latent[: len(alone)], alone, "the latent depends on the batch")
    return WORKS


def _indices(value: object, classes: list[str]) -> torch.Tensor:
    if isinstance(value, list):
        return torch.stack([_indices(inner, classes) for inner in value])
    return torch.tensor(classes.index(value))


def outcome_of(check: Callable[[], str]) -> tuple[str, str]:
    try:
        return check(), ""
    except WrongAnswerError as error:
        return WRONG, str(error)
    except Exception as error:
        return REFUSED if type(error) is ValueError else CRASHED, str(error).partition("\n")[0][
            :200
        ]


def checks_of(kind: str) -> dict[str, Callable[[], str]]:
    if kind == "timm":
        return {
            module: lambda m=module: check_timm(smallest_of(m)) for module in timm.list_modules()
        }
    return {name: partial(check_hugging_face, kind, name) for name in model_types(kind)}


def main() -> None:
    options = arguments(__doc__, ["timm", "transformers"], data=False)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for library in options.only:
        rows, notes = [], []
        for kind in ["timm"] if library == "timm" else AUTO_CLASSES:
            names = defaultdict(list)
            for name, check in checks_of(kind).items():
                outcome, reason = outcome_of(check)
                names[outcome].append(name)
                print(kind, name, outcome, reason, flush=True)
            counts = Counter({outcome: len(found) for outcome, found in names.items()})
            rows.append(
                [
                    kind,
                    counts.total(),
                    *(counts[o] for o in (NOT_BUILT, WORKS, REFUSED, WRONG, CRASHED)),
                ]
            )
            notes += [
                f"- {kind}, {o}: {', '.join(found)}"
                for o, found in sorted(names.items())
                if o != WORKS
            ]
        version = (timm if library == "timm" else transformers).__version__
        header = [
            f"{library} {version}",
            "Types",
            "Not built",
            "Works",
            "Refused",
            "Wrong",
            "Crashed",
        ]
        publish(
            f"sweep-{library}",
            "\n".join([markdown(header, rows), "", *notes]).strip(),
            options.write,
        )


if __name__ == "__main__":
    main()
