"""The domain model that every other package shares: objects, events, errors and the run state machine."""
