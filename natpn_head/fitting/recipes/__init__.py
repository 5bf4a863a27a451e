"""The recipes by name. A new one is a file and a line here."""

from natpn_head.fitting.context import Context
from natpn_head.fitting.recipes.answers import JudgedAnswers
from natpn_head.fitting.recipes.base import Recipe
from natpn_head.fitting.recipes.closed_form import ClosedForm
from natpn_head.fitting.recipes.good_examples import GoodExamples
from natpn_head.fitting.recipes.paper import Paper

RECIPES: dict[str, type[Recipe]] = {"default": ClosedForm, "paper": Paper}
# The tasks that bring a recipe of their own.
TASK_RECIPES: dict[str, type[Recipe]] = {"anomaly": GoodExamples, "answers": JudgedAnswers}


def recipe_for(context: Context) -> type[Recipe]:
    """The task's own recipe if it has one, else the one that the settings name."""
    return TASK_RECIPES.get(context.task) or RECIPES[context.settings.recipe]
