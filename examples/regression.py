"""Real targets with intervals.    python regression.py [CSV of numbers, the target in the last column]"""

import sys

import numpy as np
from sklearn.datasets import load_diabetes

import natpn_head as natpn

if sys.argv[1:]:
    table = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1)
else:
    table = np.column_stack(load_diabetes(return_X_y=True))
test, train = np.split(np.random.default_rng(0).permutation(table), [len(table) // 4])

head = natpn.NatPNHead("regression").fit(train[:, :-1], train[:, -1])
print(head.evaluate(test[:, :-1], test[:, -1]))

row = test[0, :-1]
p = head.predict([row, 20 * row])
for name, value, low, high in zip(
    ("A test row", "Twenty times it"), p.value, *p.interval(0.9), strict=True
):
    print(f"{name}: {value:.4g}, and with 90% from {low:.4g} to {high:.4g}")
