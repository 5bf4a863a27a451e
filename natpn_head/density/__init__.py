"""Normalized densities, and the linear maps in front of them."""

from natpn_head.density.flow import FLOWS, Density

__all__ = ["FLOWS", "Density"]
