"""A traced Symbol as plain nodes that can be edited. MXNet's own Symbols cannot be changed once they are made."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ppo_mx.arrays import Shapes
from ppo_mx.runtime.engine import mx

VARIABLE = "null"
"""MXNet's name for the operator of an input or a weight."""

BROADCASTING = {
    "elemwise_add": "broadcast_add",
    "elemwise_sub": "broadcast_sub",
    "elemwise_mul": "broadcast_mul",
    "elemwise_div": "broadcast_div",
    "_maximum": "broadcast_maximum",
    "_minimum": "broadcast_minimum",
    "_power": "broadcast_power",
    "_mod": "broadcast_mod",
    "_equal": "broadcast_equal",
    "_not_equal": "broadcast_not_equal",
    "_greater": "broadcast_greater",
    "_greater_equal": "broadcast_greater_equal",
    "_lesser": "broadcast_lesser",
    "_lesser_equal": "broadcast_lesser_equal",
}
"""What Python's operators give on Symbols, and what they give on NDArrays."""


@dataclass(eq=False)
class Node:
    """An operator or a variable. Only a variable has a name, and every attribute is text, as in MXNet's JSON."""

    op: str
    name: str = ""
    attrs: dict[str, str] = field(default_factory=dict)
    inputs: list["Edge"] = field(default_factory=list)
    subgraphs: list[Any] = field(default_factory=list)  # the bodies of a loop or a condition

    @property
    def output(self) -> "Edge":
        """The first output, which for most operators is the only one."""
        return self, 0

    @property
    def sources(self) -> list["Node"]:
        """The nodes that its inputs come from."""
        return [source for source, _ in self.inputs]


Edge = tuple[Node, int]
"""A tensor in the graph: a node, and the number of one of its outputs."""
EdgeShapes = Mapping[Edge, tuple[int, ...]]


def apply(op: str, *inputs: Edge, **attrs: Any) -> Edge:
    """Make a node of an MXNet operator, and return its output."""
    as_text = {key: str(value) for key, value in attrs.items()}
    return Node(op, attrs=as_text, inputs=list(inputs)).output


class Graph:
    """The nodes that `outputs` depend on. A node that nothing reads any more is no longer part of the graph."""

    def __init__(self, symbol: Any) -> None:
        data = json.loads(symbol.tojson(remove_amp_cast=False))
        nodes: list[Node] = []
        variables: dict[str, Node] = {}
        for entry in data["nodes"]:
            if entry["op"] == VARIABLE:
                # Gluon's shape hints are dropped, so that the bound arrays decide every shape.
                node = variables.setdefault(entry["name"], Node(VARIABLE, entry["name"]))
            else:
                inputs = [(nodes[index], output) for index, output, _ in entry["inputs"]]
                node = Node(entry["op"], "", entry.get("attrs", {}), inputs, entry.get("subgraphs", []))
            nodes.append(node)
        self.outputs: list[Edge] = [(nodes[index], output) for index, output, _ in data["heads"]]
        self._attrs = data["attrs"]

    def nodes(self) -> list[Node]:
        """Return all nodes, each after its inputs. An unrolled sequence is too deep for a recursive search."""
        ordered: dict[Node, None] = {}
        stack = [node for node, _ in reversed(self.outputs)]
        while stack:
            unvisited = [source for source, _ in stack[-1].inputs if source not in ordered]
            if unvisited:
                stack.extend(reversed(unvisited))
            else:
                ordered.setdefault(stack.pop())
        return list(ordered)

    def variables(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes() if node.op == VARIABLE}

    def layers(self) -> list[Node]:
        """Return the dense and convolutional layers."""
        return [node for node in self.nodes() if node.op in ("FullyConnected", "Convolution")]

    def consumers(self, node: Node) -> list[Node]:
        """Return the nodes that read this one directly."""
        return [other for other in self.nodes() if node in other.sources]

    def dependents(self, sources: Iterable[Node]) -> set[Node]:
        """Return the sources, and every node that is computed from them."""
        found = set(sources)
        for node in self.nodes():
            if not found.isdisjoint(node.sources):
                found.add(node)
        return found

    def edges_into(self, group: Collection[Node]) -> list[Edge]:
        """Return the tensors that a group of nodes reads from outside itself, each once."""
        edges = []
        for node in self.nodes():
            if node in group:
                edges += [edge for edge in node.inputs if edge[0] not in group]
        return list(dict.fromkeys(edges))

    def substitute(self, replacements: dict[Edge, Edge]) -> None:
        """Make every reader of an edge read its replacement."""
        for node in self.nodes():
            node.inputs = [replacements.get(edge, edge) for edge in node.inputs]
        self.outputs = [replacements.get(edge, edge) for edge in self.outputs]

    def cut_off(self, edges: list[Edge], prefix: str) -> tuple[list[str], Any]:
        """Replace these tensors by new variables. Return their names, and a Symbol that computes their values."""
        symbol = self.symbol(edges)
        names = [f"{prefix}{number}" for number in range(len(edges))]
        self.substitute({edge: Node(VARIABLE, name).output for edge, name in zip(edges, names, strict=True)})
        return names, symbol

    def to_json(self, outputs: list[Edge] | None = None) -> str:
        """Return the graph in MXNet's format, with its own outputs or the given ones.

        Operators are named by position, so equal graphs give equal text. Gluon's names count the blocks made so far.
        """
        positions = {node: position for position, node in enumerate(self.nodes())}

        def edges_to_json(edges: list[Edge]) -> list[list[int]]:
            return [[positions[node], output, 0] for node, output in edges]

        entries = []
        for node, position in positions.items():
            entry = {
                "op": node.op,
                "name": node.name or f"{node.op.strip('_').lower()}{position}",
                "attrs": dict(sorted(node.attrs.items())),
                "inputs": edges_to_json(node.inputs),
            }
            if node.subgraphs:
                entry["subgraphs"] = node.subgraphs
            entries.append(entry)
        variables = [position for node, position in positions.items() if node.op == VARIABLE]
        heads = edges_to_json(outputs or self.outputs)
        return json.dumps({"nodes": entries, "arg_nodes": variables, "heads": heads, "attrs": self._attrs})

    def symbol(self, outputs: list[Edge] | None = None) -> Any:
        """Return the graph as a Symbol, with its own outputs or the given ones."""
        return mx.sym.load_json(self.to_json(outputs))

    def shapes(self, variable_shapes: Shapes) -> dict[Edge, tuple[int, ...]]:
        """Return the shape of every tensor, given those of the variables."""
        edges = []
        for node in self.nodes():
            edges += node.inputs
        edges = list(dict.fromkeys(edges + self.outputs))
        known = {name: variable_shapes[name] for name in self.variables()}
        _, shapes, _ = self.symbol(edges).infer_shape(**known)
        return dict(zip(edges, shapes, strict=True))


def draws_random_numbers(graph_json: str) -> bool:
    """Return whether a graph may use MXNet's random generator. A Custom operator is Python, so it may."""
    return bool(re.search(r'"op": "[^"]*(random|sample|shuffle|Dropout|Custom)|"rrelu"', graph_json))


def with_broadcasting(symbol: Any, shapes: Shapes) -> Any:
    """Return a Symbol in which `a * b` broadcasts, as it does on NDArrays. On Symbols it needs equal shapes.

    A Symbol whose shapes fit without broadcasting is returned as it is.
    """
    known = {name: shapes[name] for name in symbol.list_arguments() if name in shapes}
    try:
        symbol.infer_shape_partial(**known)
    except mx.MXNetError:
        data = json.loads(symbol.tojson())
        for entry in data["nodes"]:
            entry["op"] = BROADCASTING.get(entry["op"], entry["op"])
        return mx.sym.load_json(json.dumps(data))
    return symbol


def spell_out_frozen_batch_norms(graph: Graph) -> None:
    """Write each BatchNorm with `use_global_stats` in plain operators, to which its statistics are frozen weights."""
    for node in graph.nodes():
        if node.op != "BatchNorm" or node.attrs.get("use_global_stats") not in ("True", "1"):
            continue
        inputs, gamma, beta, mean, variance = node.inputs
        gain = apply("rsqrt", apply("_plus_scalar", variance, scalar=node.attrs.get("eps", 1e-3)))
        if node.attrs.get("fix_gamma", "True") in ("True", "1"):
            gamma = apply("ones_like", gamma)
        gain = apply("elemwise_mul", gain, gamma)
        shift = apply("elemwise_sub", beta, apply("elemwise_mul", mean, gain))

        axis = int(node.attrs.get("axis", 1))
        if axis != 1:
            inputs = apply("SwapAxis", inputs, dim1=1, dim2=axis)
        outputs = apply("Reshape", inputs, shape=(0, 0, -1))
        outputs = apply("broadcast_mul", outputs, apply("Reshape", gain, shape=(1, -1, 1)))
        outputs = apply("broadcast_add", outputs, apply("Reshape", shift, shape=(1, -1, 1)))
        outputs = apply("reshape_like", outputs, inputs)
        if axis != 1:
            outputs = apply("SwapAxis", outputs, dim1=1, dim2=axis)
        graph.substitute({node.output: outputs})
