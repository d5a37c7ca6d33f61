"""A traced Symbol as plain nodes that can be edited."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ppo_mx.arrays import Shapes
from ppo_mx.runtime.engine import mx

# What Python's operators give on Symbols, and what they give on NDArrays.
BROADCASTING = {
    **{f"elemwise_{name}": f"broadcast_{name}" for name in ("add", "sub", "mul", "div")},
    **{f"_{name}": f"broadcast_{name}" for name in ("maximum", "minimum", "power", "mod", "equal", "not_equal")},
    **{f"_{name}": f"broadcast_{name}" for name in ("greater", "greater_equal", "lesser", "lesser_equal")},
}


@dataclass(eq=False)
class Node:
    op: str  # "null" for a variable
    name: str = ""  # of a variable
    attrs: dict[str, str] = field(default_factory=dict)
    inputs: list[tuple["Node", int]] = field(default_factory=list)  # each with the number of the output used
    subgraphs: list[Any] = field(default_factory=list)  # the bodies of a loop or a condition


Edge = tuple[Node, int]


def apply(op: str, *sources: Edge, **attrs: Any) -> Edge:
    return Node(op, "", {key: str(value) for key, value in attrs.items()}, list(sources)), 0


class Graph:
    def __init__(self, symbol: Any) -> None:
        data = json.loads(symbol.tojson(remove_amp_cast=False))
        nodes: list[Node] = []
        variables: dict[str, Node] = {}
        for entry in data["nodes"]:
            if entry["op"] == "null":  # Without Gluon's shape hints, the bound arrays decide every shape.
                nodes.append(variables.setdefault(entry["name"], Node("null", entry["name"])))
            else:
                inputs = [(nodes[index], output) for index, output, _ in entry["inputs"]]
                nodes.append(Node(entry["op"], "", entry.get("attrs", {}), inputs, entry.get("subgraphs", [])))
        self.outputs: list[Edge] = [(nodes[index], output) for index, output, _ in data["heads"]]
        self._attrs = data["attrs"]

    def nodes(self) -> list[Node]:
        """Those that the outputs depend on, each after its inputs."""
        ordered: dict[Node, None] = {}
        pending = [node for node, _ in reversed(self.outputs)]
        while pending:
            missing = [source for source, _ in pending[-1].inputs if source not in ordered]
            if missing:
                pending.extend(reversed(missing))
            else:
                ordered.setdefault(pending.pop())
        return list(ordered)

    def variables(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes() if node.op == "null"}

    def consumers(self, node: Node) -> list[Node]:
        return [other for other in self.nodes() if any(source is node for source, _ in other.inputs)]

    def dependents(self, sources: Iterable[Node]) -> set[Node]:
        """The sources, and all that is computed from them."""
        found = set(sources)
        for node in self.nodes():
            if any(source in found for source, _ in node.inputs):
                found.add(node)
        return found

    def substitute(self, replacements: dict[Edge, Edge]) -> None:
        for node in self.nodes():
            node.inputs = [replacements.get(edge, edge) for edge in node.inputs]
        self.outputs = [replacements.get(edge, edge) for edge in self.outputs]

    def to_json(self, outputs: list[Edge] | None = None) -> str:
        """Operators are named by position, as Gluon's names count the blocks that a process has made."""
        position = {node: index for index, node in enumerate(self.nodes())}

        def listed(edges: list[Edge]) -> list[list[int]]:
            return [[position[node], output, 0] for node, output in edges]

        def entry(node: Node) -> dict[str, Any]:
            name = node.name or f"{node.op.strip('_').lower()}{position[node]}"
            described = {"op": node.op, "name": name, "attrs": dict(sorted(node.attrs.items()))}
            return (
                described | {"inputs": listed(node.inputs)} | ({"subgraphs": node.subgraphs} if node.subgraphs else {})
            )

        variables = [index for node, index in position.items() if node.op == "null"]
        heads = listed(outputs or self.outputs)
        return json.dumps(
            {"nodes": list(map(entry, position)), "arg_nodes": variables, "heads": heads, "attrs": self._attrs}
        )

    def symbol(self, outputs: list[Edge] | None = None) -> Any:
        return mx.sym.load_json(self.to_json(outputs))

    def shapes(self, variables: Shapes) -> dict[Edge, tuple[int, ...]]:
        """Of every edge, given those of the variables."""
        edges = list(dict.fromkeys([*(edge for node in self.nodes() for edge in node.inputs), *self.outputs]))
        known = {name: variables[name] for name in self.variables()}
        return dict(zip(edges, self.symbol(edges).infer_shape(**known)[1], strict=True))


def draws_random_numbers(graph_json: str) -> bool:
    return bool(re.search(r'"op": "[^"]*(random|sample|shuffle|Dropout|Custom)|"rrelu"', graph_json))


def with_broadcasting(symbol: Any, shapes: Shapes) -> Any:
    """On Symbols `a * b` needs equal shapes, and on NDArrays it broadcasts. Where that matters, follow NDArrays."""
    try:
        symbol.infer_shape_partial(**{name: shapes[name] for name in symbol.list_arguments() if name in shapes})
    except mx.MXNetError:
        data = json.loads(symbol.tojson())
        for entry in data["nodes"]:
            entry["op"] = BROADCASTING.get(entry["op"], entry["op"])
        return mx.sym.load_json(json.dumps(data))
    return symbol
