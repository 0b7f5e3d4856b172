"""Executes runs: the worker, its lease, its turns, and recovery after the worker dies.

    worker, turn_context            the loop over turns; the state they share, and every write to the run
    turn                            the send path of one turn. Start reading here.
    request, preflight              building and validating a request
    local_calls                     executing the tools that shim runs
    fallbacks                       choosing the next request after a rejection, with bisection and stored_exclusions
    heartbeat, recovery             renewing leases; handling an expired lease
    persistence                     saving events; logging failures
    tracing, tracer, spans          OpenTelemetry

How it works:

- A `Worker` executes a run on a thread or a task of the process that created the run. It executes turns until the run
  has a final status or is in `requires_action`. Submitting tool outputs starts a new worker.
- The run's row has a lease: a token and an expiry time. The transaction that queues the run also assigns the lease to
  the worker. A lease is in one of three states (`store/leases.py`):

      acquired     a worker's token   That worker may write the run.
      UNCLAIMED    ""                 The run needs a worker, and the previous one has released the lease.
      NO_LEASE     None               The run has a final status or is in `requires_action`.

- Each process has one heartbeat thread. Every 5 seconds it extends its workers' leases to 20 seconds ahead, and saves
  the partial output of each stream. Every second it interrupts the workers whose run has been cancelled, has expired,
  or has another lease token.
- No process monitors another. Instead, every call that reads or adds a thread's messages or runs first calls
  `recovery.recover_run`. The gateway also polls for expired leases. A run whose lease has expired:

      is `cancelling`                             -> cancelled
      is past `expires_at`                        -> expired
      may have delivered output of this turn      -> failed, with the partial output saved as an incomplete message
      has a remote run on a legacy service        -> failed, since a restart would create a second remote run
      may have called the user's code on Foundry  -> failed, since a restart would call it again
      belongs to a connected agent                -> failed, since only its parent's worker needed the result
      has been restarted twice                    -> failed
      is on a backend that the caller lacks       -> failed
      matches none of these                       -> the turn restarts with the caller's credentials

  The lease of a live worker in the caller's process is never treated as expired.

- A process that exits normally first waits for its workers. After Ctrl-C, or when its event loop closes, a worker does
  not wait for its lease to expire: it sets the lease to UNCLAIMED or, if it may have delivered output, fails the run.

Invariants:

1. A worker writes a run only in a transaction that has locked the thread and verified the worker's lease token. A
   worker whose run has been recovered therefore writes nothing further (`turn_context.py`).
2. A change is committed before its event is published. Deltas are not changes, so they wait only for the
   commit of a change that precedes them.
3. A stream ends with exactly one final run event or `requires_action`, or with an error event that gives the cause.
4. A turn's request is sent again only if the app cannot have received any of its output.
5. An acknowledged cancellation takes precedence over every other final status.
"""
