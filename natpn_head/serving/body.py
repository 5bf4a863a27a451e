"""Reads the fields of a request to /predict."""

import json
import math
from typing import Any, NamedTuple

# Whose input this is, such as a user's id. None where the request does not say.
Group = str | float | None
# A group is kept beside each of its inputs.
MAX_GROUP_LENGTH = 1000
FIELDS = ("inputs", "explain", "group", "groups")
USAGE = 'Send {"inputs": [...]}, and if you wish "explain": true, and "group" or "groups".'


class Body(NamedTuple):
    """The inputs, still as JSON, the group of each, and whether explanations are wanted."""

    items: list[Any]
    groups: list[Group]
    explains: bool


def parse_body(body: bytes) -> Body:
    """Raises a `ValueError` that says how to mend a body that is not valid."""
    try:
        found = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The body is not JSON: {error}. {USAGE}") from error
    if not isinstance(found, dict) or not isinstance(items := found.get("inputs"), list):
        raise ValueError(f"The body has no list of inputs. {USAGE}")
    if unknown := [name for name in found if name not in FIELDS]:
        raise ValueError(f"The field {unknown[0]!r:.60} is unknown. {USAGE}")
    if not isinstance(explains := found.get("explain", False), bool):
        raise ValueError(f'"explain" must be true or false, not {explains!r:.60}.')
    return Body(items, _groups(found.get("group"), found.get("groups"), len(items)), explains)


def _groups(shared: Any, each: Any, count: int) -> list[Group]:
    """One group for each of `count` inputs, from the fields "group" and "groups"."""
    if each is None:
        if isinstance(shared, list):
            raise ValueError('"group" is one value for all inputs. For a list, use "groups".')
        return [_group(shared, '"group"')] * count
    if shared is not None:
        raise ValueError('Give "group" for all inputs or "groups" with one for each, not both.')
    if not isinstance(each, list):
        raise ValueError('"groups" is a list with one value per input. For one value, use "group".')
    if len(each) != count:
        raise ValueError(f'"groups" has {len(each):,} values for {count:,} inputs. Give one each.')
    return [_group(value, f'Row {row} of "groups"') for row, value in enumerate(each)]


def _group(value: Any, name: str) -> Group:
    """Checks one group. An empty string is none, or all unknown users would count as one."""
    if value is None or value == "":
        return None
    if isinstance(value, str) and len(value) <= MAX_GROUP_LENGTH:
        return value
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf:
        return value
    raise ValueError(
        f"{name} is {value!r:.60}. Give a string of at most {MAX_GROUP_LENGTH:,} characters, "
        "a finite number, or null."
    )
