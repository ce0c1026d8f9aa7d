"""Every number that is tuned for speed. `scripts/benchmark.py paths` measures what each path gains.

None of them may depend on the number of threads: on a CPU, `step` and `run` have to call the same
compiled kernels in order to give the same bits. Those for an accelerator are estimates.

Without a path, a run of `logreg` takes this many times as long: compiling a job whole 3.0, several
steps in a call 2.7, grouped jobs 1.3, grouped adds 1.7, reading values late 1.2. Convolutions
outside loops gain 15 for `cnn`, and adding in place 7 for `mlp` with a buffer of 100. Grouping jobs
slows `mlp`, and the compiled loop would halve the speed of the standard `logreg` job. XLA's options
for threading, fusion and other matrix libraries gain nothing.
"""

# A job is compiled whole, or stepped from the host.
MAX_STEPS_COMPILED_WHOLE = 128  # the batches of all of them are gathered first
STEPS_IN_A_CALL = 16  # where a job is stepped from the host

# A short job takes a few milliseconds at most. Many may be queued, though none can be cancelled.
SHORT_JOB_OPERATIONS_ON_CPU = 5e7
SHORT_JOB_OPERATIONS = 3e10

# The smallest jobs run in one compiled loop, which uses a single core.
MAX_JOB_OPERATIONS_IN_A_SCAN = 4e6
MAX_BYTES_IN_A_SCAN = 32e6  # of its dense state
MAX_BUFFER_BYTES_IN_A_SCAN = 1e6  # which may be copied at every arrival
MAX_BUFFER_BYTES_OF_A_NETWORK = 2e5  # whose scan copies it several times
ARRIVALS_IN_A_SCAN = 2048
ARRIVALS_PLAYED_AT_ONCE = 64  # more new objects at once would set the garbage collector off
ROWS_IN_A_CALL = 16  # that are taken out of the dense state
MAX_PLANS_SHARED = 64  # of that length, between the cells of a sweep

# For a small model, a call into JAX costs as much as the arithmetic, so calls are grouped.
SMALL_MODEL_BYTES_ON_CPU = 128e3
SMALL_MODEL_BYTES = 8e6
MAX_JOB_OPERATIONS_READ_LATE = 1e10
SMALL_JOB_BATCH_BYTES = 2e6
JOBS_IN_A_GROUP = 5
MAX_ADDS_IN_A_GROUP = 16
MAX_ARRIVALS_REGROUPED = 512  # of a network, so that each receiver's come together
SMALL_MODELS_IN_A_SMALL_STATE = 32  # a rule's state is copied once for each group of adds
MAX_THREADS_FOR_GROUPS = 8  # more would only wait for the GIL

# A rule's state of more than this many models is written in place, and not copied at each add.
MAX_MODELS_COPIED = 8
OPERATIONS_BETWEEN_COPIES = 1e11  # of the jobs, which is about a second in which a run cannot stop

# Batched execution.
MAX_JOBS_ON_A_DEVICE = 128
JOBS_ON_A_DEVICE_OF_UNKNOWN_SIZE = 16
BATCHED_READ_LAG = 32  # arrivals, so that the host prepares the next batches while one is trained

LOOK_AHEAD = 4  # times the jobs that are in training at once

MAX_KERNELS_KEPT = 64  # in a sweep
