"""Everything that depends on another package's version or private names."""
