"""Lets ONNX's attention split and join its heads itself, which spares four copies in each block."""

from typing import Any

from onnx import helper
from onnxscript.optimizer import remove_unused_nodes

# Between (rows, tokens, heads, width) and (rows, heads, tokens, width).
HEADS_FIRST = [0, 2, 1, 3]


def fold_heads_into_attention(model: Any) -> None:
    """Rewrites the model in place. Attention with other steps around it, such as a rotation, stays."""
    graph = model.graph
    makers = {name: node for node in graph.node for name in node.output}
    shapes = {x.name: x.type.tensor_type.shape.dim for x in graph.value_info}

    def before(name: str, *kinds: str) -> list[Any]:
        """The nodes that lead to a value, the last one first, if they are of these kinds."""
        found = []
        for kind in kinds:
            node = makers.get(name)
            if node is None or node.op_type != kind or not is_about_heads(node):
                return []
            found.append(node)
            name = node.input[0]
        return found

    def is_about_heads(node: Any) -> bool:
        """Whether a `Transpose` or a `Reshape` only moves, splits or joins the heads."""
        if node.op_type == "Transpose":
            return [list(x.ints) for x in node.attribute] == [HEADS_FIRST]
        if node.op_type == "Reshape":
            ends = (shapes.get(x, []) for x in (node.input[0], node.output[0]))
            joined, split = sorted(ends, key=len)
            is_regrouped = (len(joined), len(split)) == (3, 4) and joined[:2] == split[:2]
            return bool(is_regrouped and split[2].dim_value)
        return True

    for node in graph.node:
        if not (joining := before(node.output[0], "Reshape", "Transpose", "Attention")):
            continue
        attention = joining[-1]
        splits = [before(name, "Transpose", "Reshape") for name in attention.input[:3]]
        # Further inputs and outputs than the mask are a cache, which has its heads apart.
        if not all(splits) or any(attention.input[4:]) or any(attention.output[1:]):
            continue
        queries, keys, _ = (shapes[split.output[0]][2].dim_value for _, split in splits)
        options = {x.name: helper.get_attribute_value(x) for x in attention.attribute}
        options |= {"q_num_heads": queries, "kv_num_heads": keys}
        inputs = [split.input[0] for _, split in splits] + attention.input[3:4]
        node.CopyFrom(helper.make_node("Attention", inputs, node.output, node.name, **options))
    remove_unused_nodes(model)
