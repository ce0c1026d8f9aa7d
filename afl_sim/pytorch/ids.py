"""Checks a graph's whole numbers on all of the data, as JAX would clamp or wrap them silently."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from afl_sim.pytorch import graphs

_TABLES = ("embedding", "_embedding_bag", "_embedding_bag_forward_only")
_LOOKUPS = (*_TABLES, "index", "index_select", "gather", "_assert_async")


def check(program: Any, batches: Iterable[graphs.Inputs]) -> None:
    """PyTorch runs only the part of the graph that needs no weights, which is quick."""
    nodes, specs = list(program.graph.nodes), program.graph_signature.input_specs
    stored, pairs = program.state_dict | program.constants, list(zip(nodes, specs, strict=False))
    given = [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]
    fixed = {node: stored[spec.target] for node, spec in pairs if node not in given}
    trained = {node for node, spec in pairs if spec.kind == InputKind.PARAMETER}
    varying, wanted = set(given), set()
    for node in (node for node in nodes if node.op == "call_function"):
        sources, name = set(node.all_input_nodes), graphs.name_of(node.target)
        if name in _LOOKUPS and node.args[0] in fixed:
            sources.discard(node.args[0])
        is_varying = bool(sources & varying) and name != "sym_size"
        varying |= {node} if is_varying else set()
        is_whole = getattr(node.meta.get("val"), "dtype", None) == torch.int64
        if is_varying and not sources & trained and (is_whole or name in _LOOKUPS):
            wanted.add(node)
        trained |= {node} if set(node.all_input_nodes) & trained else set()
    needed = set(wanted)
    for node in reversed(nodes):
        needed |= set(node.all_input_nodes) if node in needed else set()
    for batch in batches if wanted else ():
        for piece in _pieces(program, batch):
            values = fixed | dict(zip(given, piece, strict=True))
            for node in (node for node in nodes if node in needed and node.op == "call_function"):
                values[node] = _call(node, values, node in trained, node in wanted)


def _pieces(program: Any, batch: graphs.Inputs) -> Iterable[list[torch.Tensor]]:
    """Of a size that the program takes."""
    count = len(batch["x"])
    size = next(n for n in (256, *range(2, 256)) if graphs.takes(program, n))
    for start in range(0, count, size):
        yield [tensor[torch.arange(start, start + size) % count] for tensor in batch.values()]


@torch.no_grad()
def _call(node: Any, values: dict[Any, Any], is_last: bool, is_checked: bool) -> Any:
    args, options = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
    if graphs.name_of(node.target) in _TABLES:
        table, ids = args[:2]
        if len(odd := ids[(ids < 0) | (ids >= len(table))]):
            problem = f"has {len(table):,} rows, but the data makes it look up row {odd.max():,}"
            raise graphs.refusal(node, problem)
        if is_last:
            return None
    try:
        result = node.target(*args, **options)
    except (IndexError, RuntimeError) as error:
        raise graphs.refusal(node, f"fails on the data: {graphs.cause(error):.120}") from error
    is_whole = is_checked and getattr(result, "dtype", None) == torch.int64
    if is_whole and (result != result.int()).any():
        raise graphs.refusal(node, "computes a whole number of more than 32 bits from the data")
    return result
