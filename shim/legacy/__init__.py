"""The rollout from a legacy service, which is an Assistants API that still responds.

- `router` receives every request. A thread belongs to the legacy service until one of its runs is routed to the new
  backend. Until then, `proxy` forwards its requests unchanged, and `outcomes` records how its runs end.
- Such a thread has a backup in the store if it was rescued or created through shim. `backups` keeps that up to date,
  and `files` does the same for files and vector stores.
- For the first run on the new backend, `threads` moves the thread: it stores the messages, runs and steps that
  `history` fetches, under their remote ids. The store is then the thread's source of truth, whichever backend its
  later runs use, and `RemoteThread` refers to the remote thread.
- Before a stored thread runs on the legacy service, `sync` synchronizes the messages in both directions. `runs` then
  starts a remote run and records its stream.
- `assistants` derives an assistant's origin, and creates remote proxy assistants for local ones. `assistant_routes`
  routes requests by that origin.
- `listing` merges the remote list of assistants or threads with the stored one.
- Three modules handle outages: `circuit_breaker` fails requests immediately, `assistant_cache` serves reads, and
  `outbox` queues writes.
- `no_rollout` receives every request when there is no rollout, and lets a remote run finish.
- `client` sends the requests that are not forwarded. A rescue uses it too, with its own retry policy.
- The engine depends only on the functions in `service`.

Invariants:

1. No message or function call is lost or duplicated, even if the process is killed during a copy. A move is one
   transaction. A copy to the service is recorded only when it ends, and after a crash its progress is derived from the
   remote messages.
2. A request that may have started a remote run is never retried, since that could start a second run.
3. Only the worker of a thread's active run copies that thread to the service, so two copies never overlap.
4. No transaction is open during a request to the service.
5. A list is complete or the request fails, since an app recreates any object that it does not find.
"""
