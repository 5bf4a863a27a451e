"""The paper's certainty budgets N_H, as log N_H per latent dimension."""

import math

BUDGETS = {
    "exp-half": 0.5,  # e^(H/2)
    "exp": 1.0,  # e^H
    "normal": 0.5 * math.log(4 * math.pi),  # (4π)^(H/2)
}
