"""A city's place on the globe from its name and country, beside regression on the coordinates.

python benchmarks/directions.py DATA
"""

from pathlib import Path

import numpy as np
from corpora import read_corpus
from features import features
from sklearn.linear_model import RidgeCV
from tables import arguments, markdown, publish

import natpn_head as natpn

QUIET = {"progress": False}
LEVEL = 0.9
# One training row in this many is kept for `calibrate`.
CALIBRATED = 6


def unit_vectors(degrees: np.ndarray) -> np.ndarray:
    """From (rows, 2) latitudes and longitudes."""
    a, b = np.radians(degrees).T
    return np.stack([np.cos(a) * np.cos(b), np.cos(a) * np.sin(b), np.sin(a)], 1)


def degrees_between(vectors: np.ndarray, truth: np.ndarray) -> np.ndarray:
    across = np.linalg.norm(np.cross(vectors, truth), axis=1)
    return np.degrees(np.arctan2(across, (vectors * truth).sum(1)))


def cities(data: Path) -> list[list[str]]:
    table, latents = read_corpus(data, "cities"), features(data, "minilm", "cities")
    places, train = table[["latitude", "longitude"]].to_numpy(), table["split"].eq("train").values
    x, y, test = latents[train], unit_vectors(places[train]), latents[~train]
    truth = unit_vectors(places[~train])

    def row(name: str, vectors: np.ndarray, half_angles: np.ndarray | None = None) -> list[str]:
        errors = degrees_between(vectors, truth)
        cells = [name, f"{errors.mean():.1f}°", f"{np.median(errors):.1f}°"]
        if half_angles is None:
            return [*cells, "", ""]
        return [*cells, f"{(errors <= half_angles).mean():.1%}", f"{half_angles.mean():.1f}°"]

    def cones(name: str, head: natpn.NatPNHead) -> list[str]:
        axes, half_angles = head.predict(test, **QUIET).interval(LEVEL)
        return row(name, axes.double().numpy(), half_angles.rad2deg().numpy())

    def ridge(targets: np.ndarray) -> np.ndarray:
        return RidgeCV(np.logspace(-3, 4, 29), alpha_per_target=True).fit(x, targets).predict(test)

    spare = np.arange(len(x)) % CALIBRATED == 0
    calibrated = natpn.NatPNHead("direction").fit(x[~spare], y[~spare], **QUIET)
    calibrated.calibrate(x[spare], y[spare], **QUIET)
    regression = natpn.NatPNHead("regression").fit(x, places[train], **QUIET)
    return [
        cones('`"direction"`', natpn.NatPNHead("direction").fit(x, y, **QUIET)),
        cones(f"The same, with {spare.sum():,} of the rows kept for `calibrate`", calibrated),
        row(
            '`"regression"` on latitude and longitude',
            unit_vectors(regression.predict(test, **QUIET).value.numpy()),
        ),
        row("Ridge on latitude and longitude", unit_vectors(ridge(places[train]))),
        row("Ridge on the unit vectors", ridge(y)),
    ]


if __name__ == "__main__":
    options = arguments(__doc__)
    header = ["Method", "Mean error", "Median error", "90% cones cover", "Mean half-angle"]
    publish("directions", markdown(header, cities(options.data)), options.write)
