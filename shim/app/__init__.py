"""Wires the settings and the store into a call context (`application`), and dispatches each request (`handler`).

Every entry point uses both.
"""
