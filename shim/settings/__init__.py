"""The settings: their schema, and loading from keywords, the environment and shim.toml."""
