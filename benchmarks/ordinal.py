"""Ordered labels against plain classes and CORN, on MiniLM's features."""

from pathlib import Path

import numpy as np
import torch
from coral_pytorch.dataset import corn_label_from_logits
from coral_pytorch.losses import corn_loss
from features import readings, rows_of
from replay import fitted, flat, predicted
from tables import arguments, markdown, publish
from torch import Tensor

BACKBONE, GRADES = "minilm-whole", 5
SETS = {"sst5": "label", "clothing_reviews": "rating"}
PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003)
CALIBRATING, DRAWS = 500, 20


def corn(x: Tensor, y: Tensor, queries: Tensor) -> Tensor:
    """A linear CORN layer, with the L2 penalty of least error on a fifth of the training rows."""
    centre, scale = x.mean(0), x.std(0)
    x, queries = (x - centre) / scale, (queries - centre) / scale

    def trained(rows: slice, penalty: float) -> torch.nn.Linear:
        layer = torch.nn.Linear(x.shape[1], GRADES - 1)
        optimizer = torch.optim.LBFGS(
            layer.parameters(), max_iter=60, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            own = corn_loss(layer(x[rows]), y[rows], GRADES) + penalty * layer.weight.square().sum()
            own.backward()
            return own.detach()

        optimizer.step(loss)
        return layer

    def held_out_error(penalty: float) -> float:
        said = corn_label_from_logits(trained(slice(len(x) // 5, None), penalty)(x[: len(x) // 5]))
        return float((said - y[: len(x) // 5]).abs().float().mean())

    return corn_label_from_logits(trained(slice(None), min(PENALTIES, key=held_out_error))(queries))


def measured(data: Path, corpus: str, most: int | None) -> list[str]:
    table, x = rows_of(data, BACKBONE, corpus), readings(data, BACKBONE, corpus)
    y = torch.tensor((table[SETS[corpus]] - table[SETS[corpus]].min()).to_numpy())
    table = table[table["text"] != ""].sample(frac=1, random_state=0)
    train, test = (torch.tensor(table.index[table["split"] == name]) for name in ("train", "test"))
    rows, queries, truth = x.take(train[:most]), x.take(test), y[test]
    labels = y[train[:most]]
    model = fitted(rows, labels, task="ordinal")
    said = [torch.tensor(predicted(own, queries).value) for own in (model, fitted(rows, labels))]
    said += [corn(rows.latent, labels, queries.latent), corn(flat(rows), labels, flat(queries))]
    covered, holes = [], 0
    for draw in range(DRAWS):
        order = torch.randperm(len(test), generator=torch.Generator().manual_seed(draw))
        fresh, others = order.tensor_split([CALIBRATING])
        model.calibrate(flat(queries.take(fresh)), truth[fresh], batch_size=512, progress=False)
        sets = predicted(model, queries.take(others)).label_sets(0.9)
        covered += [y in own for y, own in zip(truth[others].tolist(), sets, strict=True)]
        holes += sum(max(own) - min(own) >= len(own) for own in sets)
    errors = [f"{(own - truth).abs().float().mean():.3f}" for own in said]
    return [corpus, f"{len(labels):,}", *errors, f"{np.mean(covered):.1%}", str(holes)]


if __name__ == "__main__":
    options = arguments(__doc__)
    torch.manual_seed(0)
    header = ["Mean absolute error", "Rows", "Ordinal", "Plain classes", "CORN, last layer"]
    header += ["CORN, all our layers", "90% sets cover", "Sets with holes"]
    lines = [measured(options.data, corpus, most) for corpus in SETS for most in (500, None)]
    publish("ordinal", markdown(header, lines), options.write)
