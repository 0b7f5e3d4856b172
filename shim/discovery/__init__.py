"""Recovers assistant definitions from source code and logs.

records         splits each file into records, such as a log entry or a SQL statement
decoders        removes one layer of encoding from a record's text
python_calls    reads the arguments of create and update calls
scanner         finds the ids, saved objects and calls in all records
recovery        selects the fields of each undeclared assistant
toml_output     renders them for shim.toml
"""
