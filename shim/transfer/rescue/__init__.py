"""The rescue: copies a legacy service's agents, threads, messages, runs, steps, files and vector stores into the store.

    lists or ids ──> queue ──> fetching (thread pool) ──> saving ──> commit ──> verification
                       ^────────────── references ──────────┘

`job` runs this loop, with a client from `connection`, and then `deletions`. Worker threads only send requests. The main
thread alone accesses the queue and the store. Files are fetched last, once the vector stores that can return their
parsed text are known.

Invariants:

1. A thread with its messages, runs and steps is written in one transaction, and so is a file with its bytes. The store
   therefore determines what remains after a crash, and a rescue persists no other state.
2. A change or deletion in the store takes precedence over the remote object.
3. Every remote object is counted once, after a lookup in the store that follows the commit of its batch.
4. Only GET requests are sent.
5. A stored object is deleted only on the proof that `deletions` describes.
"""
