"""A traced Symbol as plain nodes that can be edited."""

import json
from dataclasses import dataclass, field
from typing import Any

from ppo_mx.backend.engine import mx


@dataclass(eq=False)
class Node:
    op: str  # "null" for a variable
    name: str
    attrs: dict[str, str] = field(default_factory=dict)
    inputs: list[tuple["Node", int]] = field(default_factory=list)  # each with the number of the output used


Edge = tuple[Node, int]


def apply(op: str, source: Edge, **attrs: Any) -> Edge:
    return Node(op, f"{source[0].name}_{op}", {key: str(value) for key, value in attrs.items()}, [source]), 0


class Graph:
    def __init__(self, symbol: Any) -> None:
        data = json.loads(symbol.tojson(remove_amp_cast=False))
        nodes: list[Node] = []
        for entry in data["nodes"]:
            inputs = [(nodes[index], output) for index, output, _ in entry["inputs"]]
            # Without the shape hints of Gluon's variables, the bound arrays decide every shape.
            attrs = {} if entry["op"] == "null" else entry.get("attrs", {})
            nodes.append(Node(entry["op"], entry["name"], attrs, inputs))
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

    def consumers(self, node: Node) -> list[Node]:
        return [other for other in self.nodes() if any(source is node for source, _ in other.inputs)]

    def symbol(self) -> Any:
        position = {node: index for index, node in enumerate(self.nodes())}

        def listed(edges: list[Edge]) -> list[list[int]]:
            return [[position[node], output, 0] for node, output in edges]

        data = {
            "nodes": [{"op": n.op, "name": n.name, "attrs": n.attrs, "inputs": listed(n.inputs)} for n in position],
            "arg_nodes": [index for node, index in position.items() if node.op == "null"],
            "heads": listed(self.outputs),
            "attrs": self._attrs,
        }
        return mx.sym.load_json(json.dumps(data))
