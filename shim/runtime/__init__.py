"""Blocking and waiting on a thread or an event loop, so that higher layers are written once for sync and async apps.

Design:

- An operation, such as adding a message, is a blocking function. An async client calls it on a thread pool.
- A run is a coroutine that awaits only its `Runtime`. `LoopRuntime` runs it as a task on an event loop.
- `ThreadRuntime` runs it on a dedicated thread, where each `await` blocks instead of suspending, so no loop is needed.
- Each process and each event loop has separate connections: see `shim.sdk.pools`.
- Locks, thread-locals and connections are recreated after a fork or gevent's monkey-patching: see `process.py`.
- A run passes its events to its reader through an `EventQueue`.

Invariants:

1. Code that takes a `Runtime` awaits nothing else. On a thread, a real suspension is an error.
2. A coroutine accesses the store only through `Runtime.run_in_database_pool` or `Runtime.run_in_request_pool`, so it
   never blocks the app's loop.
3. An interrupt ends a sleep or a wait for the network, a free connection or another run. It never ends a store call.
4. A run never waits for its reader.
"""
