"""Proves from its trace that a rule's `add` is sum += weight * delta, with a public weight.

Noise on that sum then hides every update, whatever the rule's `commit` goes on to do with it.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from afl_sim.aggregators import Aggregator, Arrival, Update
from afl_sim.base.records import Tree
from afl_sim.base.tracing import all_equations, propagate, traced
from afl_sim.privacy.settings import RULE, NotPrivateError

_KNOWN_AHEAD = {f"arrival.{name}" for name in ("client", "staleness", "size", "version", "time")}
_KNOWN_AHEAD |= {"update.steps"}
# Any other field is private, so a new one is safe until someone has thought about it.
_PUBLIC = _KNOWN_AHEAD | {"arrival.key"}
_PUBLIC |= {f"update.{name}" for name in ("start", "shared", "stats", "learning_rate", "index")}
_SUMMED = {"update.delta", "sum"}
_LINEAR = {"add", "add_any", "sub", "select_n", "mul", "div", "neg"}
_LINEAR |= {"reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "copy"}
_LINEAR |= {"stop_gradient"}
# All that `add` may apply to anything, public values too. Each computes from its operands alone.
_PURE = _LINEAR | set(
    """abs and argmax argmin atan2 ceil clamp concatenate cos cumsum div dot_general dynamic_slice
    dynamic_update_slice eq erf erf_inv exp exp2 expm1 floor gather ge gt integer_pow iota is_finite
    le log log1p logistic lt max min ne not or pad pow reduce_and reduce_max reduce_min reduce_or
    reduce_prod reduce_sum rem rev round rsqrt scatter scatter-add sign sin slice sort split sqrt
    square stack tan tanh transpose unstack xor jit closed_call custom_jvp_call cond scan while
    acos acosh asin asinh atan atanh cbrt cosh sinh erfc lgamma nextafter eq_to le_to lt_to
    """.split()  # noqa: SIM905
)
_ADVICE = "Write total + weight * delta, with any jnp.where in the weight, or use mean(weight=)"
_NOT_LINEAR = "its add is not plainly a sum, as it uses {}. " + _ADVICE
_OF_DATA = "a weight or a divisor depends on the clients' updates or losses"
_refusal = functools.partial(NotPrivateError, RULE)


class Sum(NamedTuple):
    """What is known of a rule that sums.

    Attributes:
        places: of the sum's leaves among those of the state.
        weight_reads, state_reads: the fields that the weight and all of the state depend on.
    """

    places: tuple[int, ...]
    weight_reads: frozenset[str]
    state_reads: frozenset[str]


class _Fact(NamedTuple):
    reads: frozenset[str] = frozenset()  # inputs, where "3" is that leaf of the state
    deltas: tuple[int, ...] = ()  # it is a multiple of these leaves in a row, plus other terms
    weight_reads: frozenset[str] | None = None  # None if that multiple is 1
    earlier: int | None = None  # one of those terms is this leaf of the sum so far
    is_uniform: bool = False  # all of its elements are the same
    fault: str | None = None

    @property
    def is_private(self) -> bool:
        return bool(_private(self.reads))


def _private(reads: frozenset[str]) -> set[str]:
    return {name for name in reads - _PUBLIC if not name.isdecimal()}


def public_part(record: Any) -> Any:
    """An update or an arrival with zeros for all that is private, which the proof may lack."""
    kind = "update" if isinstance(record, Update) else "arrival"
    names = (field.name for field in dataclasses.fields(record))
    hidden = [name for name in names if f"{kind}.{name}" not in _PUBLIC]
    return record.replace(**{k: jax.tree.map(jnp.zeros_like, getattr(record, k)) for k in hidden})


def find_sum(rule: Aggregator, state: Tree, update: Update, arrival: Arrival) -> Sum:
    """The arguments may be shapes. Any other kind of rule is refused."""
    if rule.init_memory:
        raise _refusal("it keeps a memory of each client at the server, which no noise hides")
    with traced("algorithm.aggregator's add"):
        add = jax.make_jaxpr(lambda state, *given: rule.add(state, None, *given)[0])
        jaxpr = add(state, update, arrival).jaxpr
    if unproven := {equation.primitive.name for equation in all_equations(jaxpr)} - _PURE:
        raise _refusal(_NOT_LINEAR.format(f"`{min(unproven)}`"))
    leaves = [_Fact(frozenset({str(place)})) for place in range(len(jax.tree.leaves(state)))]
    others = [*_fields("update", update), *_fields("arrival", arrival)]
    first = propagate(jaxpr, leaves + others, _apply, _Fact())
    places = tuple(place for place, fact in enumerate(first) if "update.delta" in fact.reads)
    for place in places:
        leaves[place] = _Fact(frozenset({"sum"}), earlier=place)
    results = propagate(jaxpr, leaves + others, _apply, _Fact())
    for place, fact in enumerate(results):
        if place in places and (fact.fault or fact.earlier not in (None, place)):
            is_scalar = not jax.tree.leaves(state)[place].shape and fact.fault
            raise _refusal(_OF_DATA if is_scalar else fact.fault or _NOT_LINEAR.format("a swap"))
        if place not in places and fact.is_private:
            raise _refusal(_OF_DATA)
    summed = [leaf for place in places for leaf in results[place].deltas]
    if len(set(summed)) < len(summed) or not places:
        raise _refusal(f"it keeps {'more than one' if places else 'no'} sum of the updates")
    weight_reads = frozenset[str]().union(*(results[p].weight_reads or () for p in places))
    with traced("algorithm.aggregator's commit"):
        commit = jax.make_jaxpr(lambda *given: rule.commit(*given)[1])
        committed = commit(state, update.start, arrival.key).jaxpr
    rest = [_Fact()] * (len(committed.invars) - len(leaves))
    kept = propagate(committed, leaves + rest, _apply, _Fact())
    constants = {str(i) for i, leaf in enumerate(leaves) if results[i] is leaf and kept[i] is leaf}
    if unknown := weight_reads - _KNOWN_AHEAD - constants:
        source = "a part of its state that changes" if min(unknown).isdecimal() else min(unknown)
        raise _refusal(f"its weight depends on {source}, which the schedule does not fix")
    return Sum(places, weight_reads, frozenset[str]().union(*(fact.reads for fact in results)))


def weight_of(rule: Aggregator, found: Sum, state: Tree, update: Update, arrival: Arrival) -> Any:
    """What an update of ones would add. Where layers have different weights, it is the largest."""

    def added(value: int) -> jax.Array:
        blank = replace_leaves(state, found.places, [jnp.zeros_like(x) for x in sums(found, state)])
        start, shared = jax.tree.map(jnp.zeros_like, (update.start, update.shared))
        delta = jax.tree.map(lambda x: jnp.full_like(x, value), update.delta)
        filled = update.replace(start=start, shared=shared, delta=delta)
        after = sums(found, rule.add(blank, None, filled, arrival)[0])
        return jnp.stack([x[(0,) * x.ndim] for x in after if x.size])

    return jnp.abs(added(1) - added(0)).max()


def sums(found: Sum, state: Tree) -> list[jax.Array]:
    leaves = jax.tree.leaves(state)
    return [leaves[place] for place in found.places]


def replace_leaves(state: Tree, places: tuple[int, ...], new: list[jax.Array]) -> Tree:
    (leaves, structure), by_place = jax.tree.flatten(state), dict(zip(places, new, strict=True))
    return jax.tree.unflatten(structure, [by_place.get(i, leaf) for i, leaf in enumerate(leaves)])


def _fields(record: str, value: Any) -> Iterator[_Fact]:
    for place, (path, _) in enumerate(jax.tree.leaves_with_path(value)):
        is_delta = (name := f"{record}.{path[0].name}") == "update.delta"
        yield _Fact(frozenset({name}), deltas=(place,) * is_delta)


def _apply(equation: Any, facts: list[_Fact]) -> _Fact:
    """The fact of an operation's result. Whatever is not known to be linear is a fault."""
    name, reads = equation.primitive.name, frozenset[str]().union(*(fact.reads for fact in facts))
    sizes = [math.prod(getattr(atom.aval, "shape", ())) for atom in equation.invars]
    uniform = [fact.is_uniform or size == 1 for fact, size in zip(facts, sizes, strict=True)]
    if not _private(reads):
        repeats = name in ("broadcast_in_dim", "convert_element_type")
        return _Fact(reads, is_uniform=repeats and all(uniform))
    faulty = _Fact(reads, fault=_NOT_LINEAR.format(f"`{name}`"))
    private = [place for place, fact in enumerate(facts) if fact.is_private]
    if _private(reads) - _SUMMED or (name in ("mul", "div") and len(private) == 2 and any(uniform)):
        return faulty._replace(fault=_OF_DATA)
    if fault := next((fact.fault for fact in facts if fact.fault), None):
        return faulty._replace(fault=fault)
    if name not in {*_LINEAR, "concatenate"}:
        return faulty
    result, term = equation.outvars[0].aval, facts[private[0]]
    if name == "concatenate" and result.ndim == 1:
        is_plain = all(f.reads == {"update.delta"} and f.weight_reads is None for f in facts)
        return _Fact(reads, sum((fact.deltas for fact in facts), ())) if is_plain else faulty
    if name not in _LINEAR or any(sizes[place] != result.size for place in private):
        return faulty
    if name in ("add", "add_any", "sub", "select_n"):
        return _combined(name, facts, reads, uniform[0]) or faulty
    if name in ("mul", "div", "neg"):
        factors = [place for place in range(len(facts)) if place not in private]
        is_scaling = private == [0] or (private == [1] and name == "mul")
        if not is_scaling or term.earlier is not None or not all(uniform[i] for i in factors):
            return faulty
        weight_reads = (term.weight_reads or frozenset()).union(*(facts[i].reads for i in factors))
        return term._replace(reads=reads, weight_reads=weight_reads)
    transposes = name == "reshape" and equation.params["dimensions"]
    is_exact = result.dtype in (jnp.float32, jnp.float64) and not transposes
    return term._replace(reads=reads) if is_exact else faulty


def _combined(
    name: str, facts: list[_Fact], reads: frozenset[str], is_first_uniform: bool
) -> _Fact | None:
    """For a sum of terms, or a choice between them."""
    deltas = {fact.deltas for fact in facts if fact.deltas}
    earlier = [fact.earlier for fact in facts if fact.earlier is not None]
    weights = [fact.weight_reads for fact in facts if fact.weight_reads is not None]
    if name == "select_n":
        if facts[0].is_private or not is_first_uniform:
            return None
        earlier, weights = list(set(earlier)), [*weights, facts[0].reads]
    elif name == "sub" or sum(bool(fact.deltas) for fact in facts) > 1:
        weights.append(frozenset())
    if len(deltas) > 1 or len(earlier) > 1:
        return None
    weight_reads = frozenset[str]().union(*weights) if weights else None
    return _Fact(reads, min(deltas, default=()), weight_reads, min(earlier, default=None))
