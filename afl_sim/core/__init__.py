"""One state and one transition. Read `state.py`, `spec.py`, `step.py` and `ledger.py`, in turn."""

from afl_sim.core.ledger import Counter, counted
from afl_sim.core.spec import Ids, Job, Link, Result, Round, Rule, Sampler, Spec, Worker
from afl_sim.core.state import CLIENTS, SERVER, Ledger, Node, Row, Sparse, State
from afl_sim.core.step import Route, arrive, commit, fetch, first_state, pack_ids, train

__all__ = ["Counter", "Ids", "Job", "Link", "Result", "Round", "Rule", "Sampler", "Spec", "Worker"]
