#!/usr/bin/env bash
# One run that saves at its time limit or when preempted, and requeues itself until it is finished:
#   sbatch scripts/single_run.sbatch --config=configs/async.py --workdir=runs/mine
# Submit it from the checkout, after scripts/run has made the environment.
#SBATCH --job-name=afl_sim
#SBATCH --time=4:00:00
#SBATCH --cpus-per-task=2
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

[[ "$*" == *--workdir* ]] || { echo "Give a --workdir, or a requeued job starts anew." >&2; exit 2; }
.venv/bin/python -m afl_sim.main "$@" &
run=$!

stop() { # Its argument is a command that says whether to requeue an unfinished run.
  kill -USR1 $run
  wait $run && exit
  status=$?
  "$1" && scontrol requeue "$SLURM_JOB_ID"
  exit $status
}
is_preempted() { # A cancelled job gets SIGTERM too, but has left the state RUNNING.
  [[ "$(scontrol show job "$SLURM_JOB_ID")" =~ JobState=RUNNING.*PreemptTime=[0-9] ]]
}
trap 'stop true' USR1
trap 'stop is_preempted' TERM
wait $run
