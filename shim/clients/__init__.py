"""The in-process entry points: drop-in clients, `install`, and callbacks."""
