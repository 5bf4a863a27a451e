"""Normalized densities over the latent, and the evidence that they give."""

from natpn_head.density.budgets import BUDGETS
from natpn_head.density.flow import FLOWS, Density

__all__ = ["BUDGETS", "FLOWS", "Density"]
