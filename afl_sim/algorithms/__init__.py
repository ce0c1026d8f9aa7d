"""The field's algorithms by name, each a client and an aggregator.

N clients, a buffer of B; x is the model, delta = z - start a job's update, t its staleness, n_i
the client's size and eta the server's learning rate. `plain`, `area` and `mifa` scale the client's
step by s_i = N n_i / n, and all others by 1.

Two arguments recur:

- `client`: how a job trains, as an `afl.Client`. The algorithm adds what its paper changes.
- `server_learning_rate`: eta. `fedasync` and `feddyn` have none, and for `area` it must be 1.

In a config, each keyword argument is a field of `algorithm`, and a name such as `malenia` also
defaults to its paper's schedule and local steps. In Python, you pass those to the simulation.

Examples:
    >>> from afl_sim import Client
    >>> client = Client(learning_rate=0.05, steps=10)
    >>> algorithm = fedbuff(client, server_learning_rate=0.5, staleness_weight="hinge")
    >>> algorithm.client.steps
    10
"""

from afl_sim.algorithms.adaptation import per_fedavg, pfedme
from afl_sim.algorithms.asynchronous import area, ca2fl, fadas, fedasync, fedbuff, fedvarp, mifa
from afl_sim.algorithms.averaging import fedadagrad, fedadam, fedavg, fedavgm, fedyogi, plain
from afl_sim.algorithms.compression import qafel
from afl_sim.algorithms.drift import feddyn, fednova, fedprox, scaffold
from afl_sim.algorithms.fairness import qfedavg
from afl_sim.algorithms.gossip import adpsgd, dsgd, sgp
from afl_sim.algorithms.hierarchies import fedat, halos
from afl_sim.algorithms.labels import fedlc, fedntd
from afl_sim.algorithms.low_communication import async_diloco, diloco
from afl_sim.algorithms.parallel_sgd import (
    asgd,
    dc_asgd,
    delay_adaptive,
    malenia,
    rennala,
    rescaled,
    ringleader,
    ringmaster,
)
from afl_sim.algorithms.parts import heterofl, ifca
from afl_sim.algorithms.personal import centralized, ditto, fedbn, fedper, local
from afl_sim.algorithms.protocol import Algorithm as Algorithm
from afl_sim.algorithms.representations import fedproto, moon
from afl_sim.algorithms.robust import (
    centered_clipping,
    geometric_median,
    krum,
    median,
    multi_krum,
    trimmed_mean,
)
from afl_sim.algorithms.robust_async import basgd, latest_median, zeno
from afl_sim.algorithms.urgency import port

__all__ = [
    "adpsgd",
    "area",
    "asgd",
    "async_diloco",
    "basgd",
    "ca2fl",
    "centered_clipping",
    "centralized",
    "dc_asgd",
    "delay_adaptive",
    "diloco",
    "ditto",
    "dsgd",
    "fadas",
    "fedadagrad",
    "fedadam",
    "fedasync",
    "fedat",
    "fedavg",
    "fedavgm",
    "fedbn",
    "fedbuff",
    "feddyn",
    "fedlc",
    "fednova",
    "fedntd",
    "fedper",
    "fedproto",
    "fedprox",
    "fedvarp",
    "fedyogi",
    "geometric_median",
    "halos",
    "heterofl",
    "ifca",
    "krum",
    "latest_median",
    "local",
    "malenia",
    "median",
    "mifa",
    "moon",
    "multi_krum",
    "per_fedavg",
    "pfedme",
    "plain",
    "port",
    "qafel",
    "qfedavg",
    "rennala",
    "rescaled",
    "ringleader",
    "ringmaster",
    "scaffold",
    "sgp",
    "trimmed_mean",
    "zeno",
]

# Of a config that names none. The first scales its steps, which a user's rule would not expect.
DEFAULT, DEFAULT_FOR_A_RULE = plain, fedavg
DEFAULTS_ON_A_GRAPH = {"sync": dsgd, "async": adpsgd}
