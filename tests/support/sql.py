"""Accesses a test's store through plain SQL, independently of shim's store layer."""

from pathlib import Path

import sqlalchemy as sa


def create_store_engine(store_url):
    return sa.create_engine(store_url.replace("postgresql://", "postgresql+psycopg://"), poolclass=sa.NullPool)


def execute_sql(store_url, statement, **values):
    """Executes and commits `statement`. Returns its rows, or None if it has no result set."""
    with create_store_engine(store_url).begin() as connection:
        result = connection.execute(sa.text(statement), values)
        return [tuple(row) for row in result] if result.returns_rows else None


def inspect_schema(store_url):
    """Returns each table's columns, primary key and indexes."""
    with create_store_engine(store_url).connect() as connection:
        inspector = sa.inspect(connection)
        return {
            table: (
                {(column["name"], str(column["type"]), column["nullable"]) for column in inspector.get_columns(table)},
                inspector.get_pk_constraint(table)["constrained_columns"],
                {
                    (index["name"], tuple(index["column_names"]), bool(index["unique"]))
                    for index in inspector.get_indexes(table)
                },
            )
            for table in inspector.get_table_names()
        }


def snapshot_store(store_url):
    """Returns a value that compares equal only while the contents of the store are unchanged."""
    if store_url.startswith("sqlite"):
        return {path.name: path.read_bytes() for path in Path().glob("store.db*") if path.suffix != ".db-shm"}
    return {
        table: (table_schema, execute_sql(store_url, f"select * from {table}"))
        for table, table_schema in inspect_schema(store_url).items()
    }
