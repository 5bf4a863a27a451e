"""Adam on float32 copies of any 16-bit weights, with the best epoch kept and a checkpoint."""

import math
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from natpn_head.basics.files import replacing, savable
from natpn_head.basics.notices import warn
from natpn_head.encoding.processes import Team

MAX_GRADIENT_NORM = 1.0
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(self, groups: list[tuple[list[nn.Parameter], float]]) -> None:
        groups = [(weights, rate) for weights, rate in groups if weights]
        # Small steps vanish when they are added in 16 bits. Wider weights are their own copy.
        masters = [
            [w.detach().to(torch.promote_types(w.dtype, torch.float32)) for w in ws]
            for ws, _ in groups
        ]
        self._weights = [weight for weights, _ in groups for weight in weights]
        self._masters = [master for group in masters for master in group]
        self._rates = [rate for _, rate in groups]
        self._adam = torch.optim.Adam([{"params": group} for group in masters], fused=True)
        self._best: list[Tensor] = []
        self._least_loss = math.inf
        self.steps = self.stale_epochs = 0

    @torch.no_grad()
    def step(self, rows: int, rate_share: float, team: Team) -> None:
        """Takes one step. The weights' gradients must be sums over this process's `rows` rows."""
        gradients = [
            torch.zeros_like(master) if weight.grad is None else weight.grad.to(master.dtype)
            for weight, master in zip(self._weights, self._masters, strict=True)
        ]
        count = gradients[0].new_tensor(rows)
        team.add_up([*gradients, count])
        norm = torch.stack([gradient.norm().float() for gradient in gradients]).norm()
        shrink = float(torch.maximum(count.clamp(min=1), norm / MAX_GRADIENT_NORM))
        for weight, master, gradient in zip(self._weights, self._masters, gradients, strict=True):
            weight.grad, master.grad = None, gradient.div_(shrink)
        for group, rate in zip(self._adam.param_groups, self._rates, strict=True):
            group["lr"] = rate * rate_share
        if math.isfinite(shrink):
            self._adam.step()
            self._publish()
        self._adam.zero_grad()
        self.steps += 1

    def end_epoch(self, loss: float) -> None:
        """Notes an epoch's validation loss, and keeps the weights if it is the least so far."""
        self.stale_epochs += 1
        if loss < self._least_loss:
            self._best = [master.to("cpu", copy=True) for master in self._masters]
            self._least_loss, self.stale_epochs = loss, 0

    def restore_best(self) -> None:
        """Goes back to the weights of the best epoch. Raises if no epoch had a finite loss."""
        if not self._best or not self._adam.state:
            raise RuntimeError(
                "Training gave no finite loss or gradient. Lower backbone_learning_rate, or use a "
                "backbone in bfloat16 or float32."
            )
        self._assign(self._best)

    def save(self, path: Path) -> None:
        """Writes a checkpoint, from which `resume` goes on as if nothing had happened."""
        counters = [self.steps, self.stale_epochs, self._least_loss]
        tensors = {"counters": torch.tensor(counters, dtype=torch.float64)}
        tensors |= {f"best.{index}": best for index, best in enumerate(self._best)}
        for index, master in enumerate(self._masters):
            tensors[f"weight.{index}"] = master
            tensors |= {
                f"{name}.{index}": x for name, x in self._adam.state.get(master, {}).items()
            }
        with replacing(path) as partial:
            save_file(savable(tensors), partial)

    def resume(self, path: Path) -> None:
        """Loads a checkpoint, if there is a whole one."""
        if not path.exists():
            return
        places = range(len(self._masters))
        try:
            saved = {name: tensor.clone() for name, tensor in load_file(path).items()}
            state = {i: {name: saved[f"{name}.{i}"] for name in _ADAM_STATE} for i in places}
        except (SafetensorError, KeyError):
            warn(f"The checkpoint {path} is damaged, so training starts again.")
            return
        self._adam.load_state_dict({**self._adam.state_dict(), "state": state})
        self._assign([saved[f"weight.{index}"] for index in places])
        self._best = [saved[f"best.{index}"] for index in places if f"best.{index}" in saved]
        steps, stale_epochs, self._least_loss = saved["counters"].tolist()
        self.steps, self.stale_epochs = int(steps), int(stale_epochs)

    @torch.no_grad()
    def _assign(self, values: list[Tensor]) -> None:
        for master, value in zip(self._masters, values, strict=True):
            master.copy_(value)
        self._publish()

    def _publish(self) -> None:
        for weight, master in zip(self._weights, self._masters, strict=True):
            if weight.dtype != master.dtype:
                weight.copy_(master)
