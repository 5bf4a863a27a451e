"""The recipes by name. A new one is a file and a line here."""

from natpn_head.fitting.context import Context
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.fitting.recipes.answers import JudgedAnswers
from natpn_head.fitting.recipes.base import Recipe
from natpn_head.fitting.recipes.closed_form import ClosedForm
from natpn_head.fitting.recipes.from_names import FromNames, WithNames
from natpn_head.fitting.recipes.good_examples import GoodExamples
from natpn_head.fitting.recipes.paper import Paper

__all__ = ["RECIPES", "ClosedForm", "recipe_for"]

RECIPES: dict[str, type[Recipe]] = {"default": ClosedForm, "paper": Paper}
# The tasks that bring a recipe of their own.
TASK_RECIPES: dict[str, type[Recipe]] = {"anomaly": GoodExamples, "answers": JudgedAnswers}


def recipe_for(context: Context, sample: Sample | None = None) -> type[Recipe]:
    """The recipe for a sample with names; else the task's own, or the one that the settings name."""
    if sample is not None and sample.names is not None:
        return FromNames if sample.rests_on_names else WithNames
    return TASK_RECIPES.get(context.task) or RECIPES[context.settings.recipe]
