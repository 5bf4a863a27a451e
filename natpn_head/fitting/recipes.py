"""The recipes by name. A new one is a file and a line here."""

from natpn_head.fitting.closed_form import ClosedForm
from natpn_head.fitting.paper import Paper
from natpn_head.fitting.recipe import Recipe

RECIPES: dict[str, type[Recipe]] = {"default": ClosedForm, "paper": Paper}
