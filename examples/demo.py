"""Teaches a pretrained ResNet-18 the digits 0 to 5, then shows it all ten. Writes demo.png."""

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_digits

import natpn_head as natpn

TAUGHT = 6

digits = load_digits()
pixels = (digits.images * 255 / 16).astype(np.uint8)
images, labels = [Image.fromarray(image) for image in pixels], digits.target
train, test = np.split(np.random.default_rng(0).permutation(len(images)), [1200])
train = train[labels[train] < TAUGHT]

model = natpn.attach("timm/resnet18.a1_in1k")
model.fit([images[row] for row in train], labels[train])
p = model.predict([images[row] for row in test])

flagged, right = np.array(p.decision) != "accept", p.value == labels[test]
print("\ndigit  taught  right  flagged  median familiarity")
for digit in range(10):
    rows = labels[test] == digit
    taught = "yes" if digit < TAUGHT else "no"
    shares = f"{right[rows].mean():6.0%} {flagged[rows].mean():8.0%}"
    print(f"{digit:5}  {taught:>6} {shares} {p.familiarity[rows].median():19.3f}")

figure = Figure((11, 3.4), layout="constrained")
left, right_half = figure.subfigures(1, 2)
axes, evidence = left.subplots(), p.log_evidence.numpy()
for name, rows, colour in (
    ("taught: 0 to 5", labels[test] < TAUGHT, "#2563a8"),
    ("never seen: 6 to 9", labels[test] >= TAUGHT, "#d9731a"),
):
    axes.hist(
        evidence[rows], np.histogram_bin_edges(evidence, 45), color=colour, alpha=0.65, label=name
    )
axes.set(xlabel="log evidence", ylabel="images")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
for digit, axes in enumerate(right_half.subplots(2, 5).flat):
    rows = np.flatnonzero(labels[test] == digit)
    typical = rows[evidence[rows].argsort()[len(rows) // 2]]
    says = p.decision[typical] if flagged[typical] else f"a {p.value[typical]}"
    axes.imshow(pixels[test[typical]], cmap="Greys")
    axes.set_title(says, color="#d9731a" if flagged[typical] else "#2563a8")
    axes.axis("off")
figure.savefig("demo.png", dpi=90)
print("\nThe picture is in demo.png.")
