"""HTTP routes: from a parsed request to an engine operation."""
