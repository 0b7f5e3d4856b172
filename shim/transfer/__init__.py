"""Import from files and legacy services, and export to a versioned file.

An import reads and validates all its input before it writes to the store:

    readers ──> records (fields, timestamps) or export ──> staging
    staging ──> assembly (message_ids, ordering) ──> writer (engine.merge) ──> the store

The exception is `rescue`, which writes a Foundry project's objects as it fetches them.

Invariants:

- No message is lost, duplicated or reordered unless the `ImportReport` states it.
- A file yields the same message ids in every release, because a repeated import detects duplicates by id.
"""
