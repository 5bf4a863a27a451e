"""Prints pip constraints that pin every stated dependency to its lowest version."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        if ">=" in requirement:
            # A constraint cannot name extras.
            print(re.sub(r"(\[.*\])?>=", "==", requirement))
