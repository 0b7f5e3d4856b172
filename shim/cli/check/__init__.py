"""`shim check`, which detects problems in the settings, store, backends and assistants that would fail a run."""
