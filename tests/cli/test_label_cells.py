import pytest

from natpn_head.cli.label_cells import parse_labels

BOTH = ["Health, safety", "Food"]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ('["Health, safety", "Food"]', BOTH),
        ("['Health, safety', 'Food']", BOTH),
        ("('Health, safety', 'Food')", BOTH),
        ("{'Health, safety', 'Food'}", BOTH),
        ("['Health, safety'\n 'Food']", BOTH),
        ('c("Health, safety", "Food")', BOTH),
        ('{"Health, safety",Food}', BOTH),
        ('"Health, safety", Food', BOTH),
        ("Health, safety; Food", BOTH),
        ("Health, safety|Food", BOTH),
        ('["a|b", "c;d", "[e]"]', ["a|b", "c;d", "[e]"]),
        (r'["caf\u00e9 \ud83d\ude00", "a \"b\""]', ["café 😀", 'a "b"']),
        ("""["women's", 'men']""", ["women's", "men"]),
        ("women's, men's", ["women's", "men's"]),
        ("[hot food, tea]", ["hot food", "tea"]),
        ("(a) one, two (b)", ["(a) one", "two (b)"]),
        ("('one',)", ["one"]),
        ("[1 20]", [1, 20]),
        ("[1, 20]", [1, 20]),
        ("[]", []),
        ("set()", []),
        (float("nan"), []),
    ],
)
def test_a_list_of_labels_as_common_tools_write_it(cell, expected):
    assert parse_labels([("line 2", cell)], "multilabel", [], None) == [expected]
