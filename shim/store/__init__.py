"""SQL and migrations. The store is the only record of a conversation: backends retain nothing between requests.

`schema.py` has the tables, `migrations.py` upgrades them, and `documents.py` has the rules for stored fields.
"""
