"""Brings what earlier releases saved up to the present format, one version at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from natpn_head.evidence import WeightedSum
from natpn_head.saving.schema import FORMAT_VERSION, Record
from natpn_head.state import FitState

NAMES_IN_2 = {"doubt": "standard_error", "allowances": "class_offsets", "pinned": "was_trained_on"}
FAMILY_TENSORS = {
    "poisson": ["prior_mean", "prior_variance"],
    "negative_binomial": ["prior_mean", "prior_variance"],
    "von_mises": ["resultant"],
}


def migrated(manifest: Record) -> Record:
    """A manifest of any released format, in the present one."""
    for version in range(manifest["format_version"], FORMAT_VERSION):
        manifest = STEPS[version](manifest)
    return manifest


def _from_1(saved: Record) -> Record:
    """From format 1 to 2. Tensors keep their names, and the new records point at them."""
    if saved["kind"] == "ensemble":
        members, calibration = list(map(_from_1, saved["members"])), saved["calibration"]
        return saved | {"members": members, "calibration": _calibration("", calibration)}
    old = saved["head"]
    head = {
        "labels": old["labels"],
        "columns": None,
        "network": _network(old["network"]),
        "shift": old["shift"] and _shift(old["shift"]),
        "calibration": _calibration("calibration.", old["calibration"]),
        "sketching": {"tensor": "sketching"},
    }
    trained = "seen" if saved.get("backbone", {}).get("tuned") else None
    return saved | {"head": head, "memory": saved["memory"] | {"trained": trained}}


def _from_2(saved: Record) -> Record:
    """From format 2 to 3. A flag becomes the layout, and two tensors get other names."""

    def renamed(calibration: Record) -> Record:
        return {NAMES_IN_2.get(name, name): value for name, value in calibration.items()}

    if saved["kind"] == "ensemble":
        members = list(map(_from_2, saved["members"]))
        return saved | {"members": members, "calibration": renamed(saved["calibration"])}
    head, layout = saved["head"], "inspected" if saved["task"] == "anomaly" else "whole"
    if head["labels"]["per_position"]:
        route = saved.get("backbone", {}).get("plan", {}).get("positions", {})
        layout = "words" if route.get("tokens") else "grid"
    return saved | {"head": head | {"layout": layout, "calibration": renamed(head["calibration"])}}


STEPS: dict[int, Callable[[Record], Record]] = {1: _from_1, 2: _from_2}


def migrated_table(table: dict[str, Tensor], per_position: bool) -> dict[str, Tensor]:
    """The memory's rows, under the present names. Positions without locations get negative ones."""
    if per_position:
        table = {"locations": -1 - torch.arange(len(table["owners"]))[:, None]} | table
    return {NAMES_IN_2.get(name, name): column for name, column in table.items()}


def _part(name: str, prefix: str, *tensors: str, **fields: Any) -> Record:
    return {"part": name, **{tensor: {"tensor": prefix + tensor} for tensor in tensors}, **fields}


def _calibration(prefix: str, old: Record) -> Record:
    return _part("calibration", prefix, "evidence", "nonconformity", "floors", "signals", **old)


def _affine(prefix: str, old: Record | None) -> Record | None:
    return old and _part("affine", prefix, "weight", "bias", "centre", "scale")


def _network(old: Record) -> Record:
    name, settings = old["family"]["name"], old["family"]["settings"]
    tensors = ["log_spread", *FAMILY_TENSORS.get(name, [])]
    layers = {part: _affine(f"network.{part}.", old[part]) for part in ("bottleneck", "decoder")}
    family = _part(name, "network.family.", *tensors, **settings)
    evidence = _evidence("network.evidence.", old["evidence"])
    return _part("network", "", width=old["width"], family=family, evidence=evidence, **layers)


def _evidence(prefix: str, old: Record) -> Record:
    terms = [
        _part(name, "", density=_density(f"{prefix}densities.{name}.", density))
        for name, density in old["densities"]
    ]
    if old["contrast"]:
        terms.append(_part("contrast", f"{prefix}contrast.", "weight", "bias", **old["contrast"]))
    if old["logit_source"]:
        probe, ceiling = _affine(f"{prefix}probe.", old["probe"]), f"{prefix}logit_ceiling"
        terms.append(_part("logits", "", probe=probe, ceiling={"tensor": ceiling}))
    if latent_map := old["latent_map"]:
        terms += [_part("length", "", extent={"tensor": f"{prefix}length_range"})] * latent_map[
            "unit"
        ]
        latent_map = _part(
            "latent_map", f"{prefix}latent_map.", "centre", "whitening", **latent_map
        )
    return _part("evidence", prefix, "weights", "offset", terms=terms, latent_map=latent_map)


def _density(prefix: str, old: Record) -> Record:
    def layer(index: int) -> Record:
        own = f"{prefix}layers.{index}."
        if old["flow"] == "radial":
            return _part("radial", own, "centre", "raw_alpha", "raw_beta")
        names = [f"hyper.{i}.{kind}" for i in (0, 2, 4) for kind in ("weight", "bias")]
        weights = [
            {"tensor": f"{own}step.{n}"}
            for n in (names if old["width"] > 1 else ["phi.0", "phi.1"])
        ]
        return _part("maf", "", width=old["width"], reverses=index % 2 == 1, weights=weights)

    tensors = ("weight", "bias", "half_precision")
    base = _part("mixture", f"{prefix}base.", *tensors, components=old["components"])
    return _part("density", "", base=base, layers=list(map(layer, range(old["layers"]))))


def _shift(old: Record) -> Record:
    places = range(len(old["names"]))
    maps = [
        _part("latent_map", f"shift.maps.{i}.", "centre", "whitening", unit=False) for i in places
    ]
    densities = [_density(f"shift.densities.{i}.", old["densities"][i]) for i in places]
    return _part(
        "shift", "shift.", "centres", "scales", **old | {"maps": maps, "densities": densities}
    )


def migrate_state_dict(saved: dict[str, Tensor], prefix: str, state: FitState) -> None:
    """Edits a user's own `state_dict` from an earlier release, so that it loads into `state`.

    Where its evidence is of another kind than the state's, only what a loop can train is taken. The
    rest stays as it is now, and `refresh` fits it again.
    """
    calibration = f"{prefix}calibration."
    for before, name in NAMES_IN_2.items():
        if calibration + before in saved:
            saved[calibration + name] = saved.pop(calibration + before)
    if state.calibration.keys is not None and f"{calibration}signals" in saved:
        saved.setdefault(f"{calibration}keys", state.calibration.keys)
    is_sum = f"{prefix}network.evidence.weights" in saved
    if f"{prefix}network.evidence.length_range" not in saved and (
        not is_sum or isinstance(state.network.evidence, WeightedSum)
    ):
        return
    old = {
        name.removeprefix(prefix): saved.pop(name)
        for name in list(saved)
        if name.startswith(prefix)
    }
    taken = ("network.decoder.", "network.bottleneck.", "network.family.")
    for name, own in state.state_dict(keep_vars=True).items():
        is_taken = own.requires_grad or name.startswith(taken)
        in_2 = name.replace("evidence.flow.", "evidence.terms.0.density.")
        in_1 = in_2.replace("terms.0.density.", "densities.latent.")
        saved[prefix + name] = old.get(in_2, old.get(in_1, own)) if is_taken else own
