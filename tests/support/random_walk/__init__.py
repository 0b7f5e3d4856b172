"""The parts of tests/legacy/test_random_walks.py: a state machine, its expected state, and the processes it drives."""
