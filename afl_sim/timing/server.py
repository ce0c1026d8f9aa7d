"""The server that a policy drives, and the passing of simulated time."""

import functools
import heapq
import math
import numbers
from collections.abc import Callable, Generator, Iterable, Iterator
from operator import attrgetter
from typing import Any, NoReturn

import numpy as np
from immutables import Map
from numpy.typing import ArrayLike

from afl_sim.base import errors
from afl_sim.base.seeding import Stream
from afl_sim.timing.clocks import Clocks, draw_weights, job_ends, job_means
from afl_sim.timing.events import (
    ARRIVE,
    ASK,
    COMMIT,
    CUT,
    DISCARD,
    GO_ON,
    LOSE,
    SET,
    START,
    Action,
    Question,
)
from afl_sim.timing.jobs import FirstStartError, Job, PolicyError, Request, Running
from afl_sim.timing.pool import Pool
from afl_sim.timing.workload import Messages, Workload, known

Policy = Callable[["Server"], Generator[Any, Any, None]]

# Calls between two arrivals, after which a policy is taken to go round in circles.
_MAX_CALLS, _MAX_CALLS_FOR_A_CLIENT = 100_000, 100
_ALL = "all"
_SETTING = errors.number(-3e38, 3e38)


class _NobodyReturnsError(Exception):
    """The policy waits for jobs whose clients are offline for good."""


class Server:
    """What a policy drives. The policy yields the results of `wait` and of its questions.

    The schedule makes it, and you never construct one.

    Attributes:
        time: the present simulated time.
        version: the number of commits so far.
        num_clients: N.
        buffer_size: the most updates that a round can hold.
        rng: a NumPy generator, which has to be the policy's only source of randomness.
    """

    def __init__(self, clocks: Clocks, buffer_size: int, workload: Workload | None) -> None:
        count, seed = clocks.num_clients, clocks.seed
        self._time, self._version, self._buffered = 0.0, 0, 0
        self._num_clients, self._buffer_size = count, buffer_size
        self.rng = Stream.POLICY.rng(seed)
        self._workload, self._job_end = workload, job_ends(clocks, workload)
        self._dropout, self._draw_dropout = clocks.dropout, Stream.DROPOUT.rng(seed).random
        self._sampling_rng, self._weights = Stream.SAMPLING.rng(seed), np.ones(count)
        availability = clocks.availability or (lambda rng, n: lambda client, time: time)
        self._next_online = availability(Stream.AVAILABILITY.rng(seed), count)
        self._open: dict[int, tuple[int, Job]] = {}  # running or still to be taken, with a number
        self._running: Map[int, Job] = Map()  # by that number
        self._untimed: list[tuple[int, Job, float]] = []  # with their steps over the usual
        self._ends: list[tuple[float, int, int]] = []  # a heap of time, client and number
        self._to_put_back: dict[int, float | None] = {}  # with the time at which it was drawn
        self._resting: dict[int, float] = {}  # until that version
        self._rests_ending: dict[float, list[int]] = {}
        self._clocks, self._just_held = clocks, dict[int, int]()  # versions, since the last take
        self._actions: list[Action] = []
        self._request: Request | None = None
        self._setting_names = workload.setting_names if workload else ()
        self._messages = workload.messages if workload else None
        self._waited_in_vain, self._max_calls = False, _MAX_CALLS + _MAX_CALLS_FOR_A_CLIENT * count
        self._started = self._started_by_last_take = self._arrivals = self._calls = 0

    time = property(attrgetter("_time"), doc="The present simulated time.")
    version = property(attrgetter("_version"), doc="The number of commits so far.")
    num_clients = property(attrgetter("_num_clients"), doc="N.")
    buffer_size = property(attrgetter("_buffer_size"), doc="The most updates in a round.")

    @property
    def buffered(self) -> int:
        """The number of updates in the open round."""
        self._count_look()
        return self._buffered

    @property
    def sizes(self) -> np.ndarray:
        """Each client's number of training examples."""
        return known(self._workload, "server.sizes").sizes

    @property
    def steps(self) -> np.ndarray:
        """The local steps of each client's job, unless `start` is given others."""
        return known(self._workload, "A job's number of steps").steps

    @property
    def batch_size(self) -> int:
        """The number of examples in a local step."""
        return known(self._workload, "server.batch_size").batch_size

    @property
    def mean_latencies(self) -> np.ndarray:
        """The mean duration of each client's usual job, with its transfers."""
        return job_means(self._clocks, self._workload)

    @property
    def next_end(self) -> float:
        """The earliest time at which a running job may end. A real server could only guess it."""
        self._count_call()
        self._time_new_jobs()
        while self._ends and self._ends[0][2] not in self._running:
            heapq.heappop(self._ends)
        return self._ends[0][0] if self._ends else math.inf

    @property
    def running(self) -> Running:
        """The jobs that have been started and have not ended."""
        self._count_look()
        return Running(self._running)

    @property
    def offline(self) -> int:
        """How many clients `draw` has found offline that have yet to come back."""
        return len(self._pool.offline)

    def is_online(self, client: int) -> bool:
        """Whether `client` is online now, be it busy or idle."""
        return self._next_online(self._checked(client), self._time) <= self._time

    def draw(self, count: int) -> list[int]:
        """Up to `count` idle, online clients, drawn uniformly. It starts none of them."""
        self._count_call()
        if not isinstance(count, int | np.integer) or count < 0:
            self._refuse(f"draws {count!r:.40} clients, which is no whole number from 0 on")
        for client in filter(self._is_free, self._to_put_back):
            self._pool.put_back(client)
        drawn = self._pool.draw(count, self._time, self._is_free)
        self._to_put_back = dict.fromkeys(drawn, self._time)
        return drawn

    def set_weights(self, weights: ArrayLike) -> None:
        """From now on, `draw` picks in proportion to `weights`, which has one for each client."""
        self._weights = draw_weights(weights, self._num_clients)
        vars(self).pop("_pool", None)

    def rest(self, client: int, rounds: float = 1) -> None:
        """`draw` passes over `client` for that many more `rounds`, or with `math.inf` for good."""
        if rounds != math.inf:
            errors.EVERY.check(rounds=rounds)
        self._resting[client := self._checked(client)] = self._version + rounds
        self._rests_ending.setdefault(self._version + rounds, []).append(client)

    def start(
        self,
        client: int,
        steps: int | None = None,
        *,
        version: int | None = None,
        **settings: float,
    ) -> Job:
        """A job from the current version. It takes time in proportion to its steps.

        An offline client gets the version now, and begins when it returns.

        Args:
            client: the index of one that is not busy.
            steps: in place of the client's usual number.
            version: that of the client's last job, to go on without a new model. The client holds
                it until the policy takes another client's job or asks for losses.
            settings: numbers for `local.settings` and `update.settings`. Every job must get the
                same names, but for `learning_rate`, which replaces the client's.
        """
        self._count_call()
        client, share = self._checked(client), 1.0
        if client in self._open:
            if self._open[client][1].end_time is None:
                self._refuse(f"starts client {client}, which is busy with another job")
            self.cancel(self._open[client][1])
        version = self._version if version is None else version
        if version != self._version and version != self._just_held.get(client):
            self._refuse(
                f"starts client {client} from version {version!r:.40}, which it does not hold. It "
                "can go on from its last job's start_version, before another job is taken"
            )
        if steps is not None:
            if not errors.COUNT.test(steps):
                self._refuse(f"asks for {steps!r:.40} steps, which is not {errors.COUNT.words}")
            share = (steps := int(steps)) / self.steps.item(client)
        usual = self._workload.steps.item(client) if self._workload else None
        just_drawn = self._to_put_back.pop(client, None) == self._time
        begins = self._time if just_drawn else self._next_online(client, self._time)
        job = Job(client, steps or usual, begins, int(version))
        number = self._started = self._started + 1
        self._open[client], self._running = (number, job), self._running.set(number, job)
        self._untimed.append((number, job, share))
        steps = None if share == 1 else steps
        if version == self._version:
            self._actions.append((START, self._time, client, steps))
        else:
            self._actions.append((GO_ON, self._time, client, (job.start_version, steps)))
        if self._setting_names is None:
            raise FirstStartError(*self._numbers(settings))
        if settings or self._setting_names:
            self._actions.append((SET, self._time, client, self._numbers(settings)))
        return job

    def interrupt(self, job: Job) -> None:
        """Ends a running `job` now, with the whole steps that it has made. You may then take it.

        Its steps are taken to be equally long, and to leave time for its transfers. It is lost if
        it has made none, or if its client is offline.
        """
        self._check_job(job, "interrupts")
        if not self._is_open(job) or job.end_time is not None:
            self._refuse(f"interrupts a job of client {job.client} that is not running")
        self._time_new_jobs()
        transfers, steps = known(self._workload, "server.interrupt").transfer_times, job.steps or 0
        begun = job.start_time + (0 if transfers is None else transfers.item(job.client))
        share = (self._time - begun) / (job._planned_end - begun) if self._time > begun else 0
        job.steps = min(steps, math.floor(steps * share * (1 + 1e-12)))  # despite rounding
        if 0 < job.steps < steps:
            self._actions.append((CUT, self._time, job.client, job.steps))
        delivered = job.steps > 0 and self.is_online(job.client)
        self._end(self._open[job.client][0], self._time, delivered)

    def wait(self, until: float | None = None, *, online: bool = False) -> Any:
        """To be yielded. It advances to the next job's end, and gives that job.

        It gives None at the time `until`, or at once if nothing runs and there is no `until`. With
        `online`, it also gives None when one of the `offline` clients comes back.
        """
        if until is not None and not (isinstance(until, float | numbers.Real) and until == until):
            self._refuse(f"waits until {until!r:.40}, which is no time")
        limit = math.inf if until is None else float(until)
        return self._ask("wait", functools.partial(self._advance, limit, online))

    def take(self, job: Job) -> bool:
        """Puts the update of an ended `job` into the buffer. For a lost job it only gives False."""
        self._check_job(job, "takes")
        if job.lost:
            return False
        if job.arrival is not None:
            self._refuse(f"takes a job of client {job.client} twice")
        if not self._is_open(job):
            cause = f"was cancelled, or whose client {job.client} started again"
            self._refuse(f"takes a job that {cause}")
        if job.end_time is None:
            self._refuse(f"takes a job of client {job.client} that has not ended: wait for it")
        if self._buffered == self._buffer_size:
            self._refuse(
                f"overfills the buffer, which holds {self._buffer_size:,}: commit first, or raise "
                "schedule.buffer_size"
            )
        job.arrival, self._arrivals, self._calls = self._arrivals, self._arrivals + 1, 0
        self._buffered, self._started_by_last_take = self._buffered + 1, self._started
        self._just_held.clear()
        self._close(job, ARRIVE)
        return True

    def cancel(self, job: Any = _ALL) -> None:
        """Discards that `job`, running or ended, unless it is gone. By default, all that run."""
        self._count_call()
        # After a wait that gave None, an explicit None is that result, and not a wish for all.
        if job is not _ALL and (job is not None or self._waited_in_vain):
            self._check_job(job, "cancels")
            jobs = [job] * self._is_open(job)
        else:
            timed = [self._running.get(number) for *_, number in reversed(self._ends)]
            jobs, self._ends = list(filter(None, dict.fromkeys([*timed, *self.running]))), []
        for cancelled in jobs:
            self._close(cancelled, DISCARD)

    def commit(self) -> None:
        """Makes the next version from the buffer. With an empty buffer it does nothing."""
        self._count_call()
        if not self._buffered:
            return
        self._version, self._buffered = self._version + 1, 0
        self._actions.append((COMMIT, self._time, 0, None))
        ending = dict.fromkeys(self._rests_ending.pop(self._version, ()))
        rested = [client for client in ending if self._resting.get(client) == self._version]
        for client in rested:
            del self._resting[client]
        if rested:
            self._to_put_back = dict.fromkeys(rested) | self._to_put_back

    def reply(self) -> Any:
        """To be yielded after `commit`. An edge that has reported waits for the cloud's model.

        Without this it waits at its next yield, and the jobs that it starts meanwhile begin then.
        """
        return self._ask("reply", lambda: False)

    def losses(self, jobs: Iterable[Job]) -> Any:
        """To be yielded. It gives an array of the training losses of taken `jobs`."""
        entries = self._entries(jobs, "losses", "loss")
        return self._ask("losses", lambda: Question(entries, probes=False))

    def messages(self, jobs: Iterable[Job]) -> Any:
        """To be yielded. It gives what `client.send` gave in taken `jobs`, with a row for each.

        The state keeps every message for a resume, so one may have up to 1,024 numbers.
        """
        firsts = self._entries(jobs, "messages", "message")

        def question() -> Question:
            size, read = known(self._workload, "server.messages").messages or Messages(
                0, np.asarray
            )
            entries = [first + 1 + place for first in firsts for place in range(size)]
            return Question(entries, False, read=lambda x: read(x.reshape(len(firsts), size)))

        return self._ask("messages", question)

    def probe(self, clients: Iterable[int], power: float = 1) -> Any:
        """To be yielded. It gives the current version's training loss for each of `clients`.

        That is the mean over a client's examples or, with a `power` of 2, the root mean square. It
        costs no simulated time and no bytes.
        """
        errors.POSITIVE.check(power=power)
        subjects = list(map(self._checked, self._listed(clients, "probe", "clients")))
        return self._ask("probe", lambda: Question(subjects, probes=True, power=power))

    @functools.cached_property
    def _pool(self) -> Pool:
        return Pool(self._weights, self._sampling_rng, self._next_online)

    def _entries(self, jobs: Iterable[Job], name: str, what: str) -> list[int]:
        """Where the record has those jobs' losses, each of which its message follows."""
        entries, length = [], 1 + (self._messages.size if self._messages else 0)
        for job in self._listed(jobs, name, "jobs"):
            self._check_job(job, f"asks for the {what} of")
            if job.arrival is None:
                cause = "was lost" if job.lost else "it has not taken"
                self._refuse(f"asks for the {what} of a job of client {job.client} that {cause}")
            entries.append(job.arrival * length)
        return entries

    def _numbers(self, settings: dict[str, Any]) -> dict[str, float]:
        """The learning rate comes first, and is -1 if the client's own holds."""
        for name, value in settings.items():
            accepts = errors.NON_NEGATIVE if name == "learning_rate" else _SETTING
            if not accepts.test(value := np.asarray(value).tolist()):
                self._refuse(f"gives a job {name}={value}, which is not {accepts.words}")
        numbers = {"learning_rate": -1.0} | {k: float(settings[k]) for k in sorted(settings)}
        if tuple(numbers) != (names := self._setting_names or tuple(numbers)):
            odd = min({*names} ^ {*numbers})
            self._refuse(f"gives {odd} to some jobs only. Give it to the first and every other")
        return numbers

    def _advance(self, until: float, online: bool) -> Job | None:
        self._time_new_jobs()
        ends, pool = self._ends, self._pool
        while True:
            while ends and ends[0][2] not in self._running:
                heapq.heappop(ends)
            stop = min(until, pool.offline[0][0]) if online and pool.offline else until
            if not ends or stop < ends[0][0]:
                if stop < math.inf:
                    self._time = max(self._time, stop)
                    pool.wake(self._time)
                elif self._running:
                    raise _NobodyReturnsError
                return None
            end, client, number = heapq.heappop(ends)
            if end >= self._time:  # an edge may have waited beyond it
                self._time = end
            returns = self._next_online(client, end)
            if not end < returns < math.inf:
                return self._end(number, end, delivered=returns < math.inf)
            heapq.heappush(ends, (returns, client, number))
            if pool.wake(self._time) and online:
                return None

    def _time_new_jobs(self) -> None:
        """In the order of the clients' tickets, so that the order of starting changes nothing."""
        tickets = self._pool.tickets
        if len(self._untimed) > 1:
            self._untimed.sort(key=lambda untimed: tickets[untimed[1].client])
        for number, job, share in self._untimed:
            if number in self._running and job.start_time < math.inf:
                end = self._job_end(job.start_time, job.client, share)
                job._planned_end = end
                heapq.heappush(self._ends, (end, job.client, number))
        self._untimed.clear()

    def _end(self, number: int, time: float, delivered: bool) -> Job:
        job, self._running = self._running[number], self._running.delete(number)
        job.end_time, self._to_put_back[job.client] = time, None
        job.lost = not delivered or (self._dropout > 0 and self._draw_dropout() < self._dropout)
        if job.lost:
            self._close(job, LOSE)
        return job

    def _close(self, job: Job, kind: int) -> None:
        number, _ = self._open.pop(job.client)
        self._just_held[job.client] = job.start_version
        if job.end_time is None:
            self._running, self._to_put_back[job.client] = self._running.delete(number), None
        self._actions.append((kind, self._time, job.client, job.end_time))

    def _is_open(self, job: Job) -> bool:
        return job.client in self._open and self._open[job.client][1] is job

    def _is_free(self, client: int) -> bool:
        busy = client in self._open and self._open[client][1].end_time is None
        return not busy and client not in self._resting

    def _ask(self, name: str, result: Callable[[], Any]) -> Request:
        self._count_call()
        if self._workload and name in (refusals := self._workload.refusals or {}):
            raise PolicyError(refusals[name])
        self._request = Request(name, result)
        return self._request

    def _count_call(self) -> None:
        if self._request is not None:
            self._request.complain()
        self._count_look()

    def _count_look(self) -> None:
        self._calls += 1
        if self._calls > self._max_calls:
            if not self._running and self._started == self._started_by_last_take:
                self._refuse("waits for ever with nothing running")
            raise PolicyError(
                f"No update has been taken in {self._calls:,} calls of the server, at time "
                f"{self._time:g}. Does the policy never wait or take, or is a deadline too short?"
            )

    def _check_job(self, job: Any, verb: str) -> None:
        self._count_call()
        if job is None:
            self._refuse(f"{verb} None, which wait gives at `until` or with nothing running")
        if not isinstance(job, Job):
            self._refuse(f"{verb} {job!r:.40}, which is not a job from start or wait")

    def _checked(self, client: Any) -> int:
        whole = type(client) is int or isinstance(client, np.integer)
        if not (whole and 0 <= client < self._num_clients):
            self._count_call()
            last = self._num_clients - 1
            self._refuse(f"names the client {client!r:.40}, but they are 0 to {last}")
        return int(client)

    def _listed(self, items: Any, name: str, what: str) -> list[Any]:
        if not isinstance(items, Iterable):
            self._refuse(f"gives {name} {items!r:.40}, and not a list of {what}")
        return list(items)

    def _refuse(self, mistake: str) -> NoReturn:
        raise PolicyError(f"At time {self._time:g}, the policy {mistake}.")


def play(policy: Policy, server: Server) -> Iterator[Action]:
    """Runs the policy. Whoever gets a question has to answer it before reading on."""
    steps, result = policy(server), None
    if not isinstance(steps, Generator):
        raise PolicyError("The policy has no yield. It must be a generator: `yield server.wait()`.")
    while True:
        try:
            request = steps.send(result)
        except StopIteration:
            break
        except AttributeError as error:
            if "of 'Server' object has no setter" in str(error):
                server._refuse("assigns to the server. To let time pass, yield server.wait(until)")
            raise
        if server._request is None or request is not server._request:
            server._count_call()
            server._refuse(f"yields {request!r:.40}, and not its call of wait, losses or probe")
        actions, server._actions, server._request = server._actions, [], None
        yield from actions  # before time passes, since an edge may have to wait after one of them
        try:
            result = request.result()
        except _NobodyReturnsError:
            break
        server._waited_in_vain = result is None
        if isinstance(question := result, Question):
            server._just_held.clear()
            if question.subjects:
                yield ASK, server._time, 0, question
            result = question.read(question.answer if question.subjects else np.zeros(0))
    if server._request is not None:
        server._request.complain()
    yield from server._actions
