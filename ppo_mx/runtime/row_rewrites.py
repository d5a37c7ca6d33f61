"""Rewrites for operators that work along the rows of a table, as the loss's do on logits and actions.

MXNet's own kernels for them handle one number at a time. Those of oneDNN and BLAS are ten to thirty times as fast on
a wide table, and slower on a narrow one, so each rewrite looks at the shape.
"""

from ppo_mx.runtime.graph import Edge, EdgeShapes, Graph, Node, apply

# The fewest columns for which each rewrite pays.
WIDE_FOR_SOFTMAX = 8
WIDE_FOR_PRODUCT = 4


def _is_wide_table(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and shape[1] >= WIDE_FOR_PRODUCT


def vectorize_softmaxes(graph: Graph, shapes: EdgeShapes) -> None:
    """Move a log-softmax, and the probabilities that are made from it, to oneDNN."""
    replacements: dict[Edge, Edge] = {}
    for node in graph.nodes():
        is_ours = node.op == "log_softmax" and node.attrs == {"temperature": "1.0"}
        if is_ours and shapes[node.output][-1] >= WIDE_FOR_SOFTMAX:
            node.attrs = {}
            for consumer in graph.consumers(node):
                if consumer.op == "exp":
                    replacements[consumer.output] = apply("softmax", node.inputs[0])
    graph.substitute(replacements)


def use_products_with_ones(graph: Graph, shapes: EdgeShapes) -> None:
    """Turn the sum of each row, and the repetition of one row for each sample, into matrix products."""
    replacements: dict[Edge, Edge] = {}
    for node in graph.nodes():
        if _sums_rows(node) and _is_wide_table(shapes[node.inputs[0]]):
            table = node.inputs[0]
            sums = apply("dot", table, apply("_ones", shape=(shapes[table][1], 1)))
            if len(shapes[node.output]) == 1:
                sums = apply("squeeze", sums, axis=1)
            replacements[node.output] = sums
        elif _repeats_a_row(node, shapes):
            row, like = node.inputs
            first_column = apply("slice_axis", apply("BlockGrad", like), axis=1, begin=0, end=1)
            replacements[node.output] = apply("dot", apply("ones_like", first_column), row)
    graph.substitute(replacements)


def _sums_rows(node: Node) -> bool:
    return node.op == "sum" and node.attrs.get("axis") in ("1", "-1") and "exclude" not in node.attrs


def _repeats_a_row(node: Node, shapes: EdgeShapes) -> bool:
    if node.op != "broadcast_like" or not _is_wide_table(shapes[node.output]):
        return False
    row, like = node.inputs
    return shapes[row] == (1, shapes[node.output][1]) and shapes[like] == shapes[node.output]
