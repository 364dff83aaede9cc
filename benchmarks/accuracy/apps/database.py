"""An in-memory SQLite database, which is the `deps` of one conversation."""

import sqlite3
from collections import Counter


class Database:
    def __init__(self, script):
        self._connection = sqlite3.connect(":memory:", check_same_thread=False)
        self._connection.row_factory = sqlite3.Row
        self._connection.executescript(script)
        self._attempt_counts = Counter()

    def query(self, sql, *parameters):
        return [dict(row) for row in self._connection.execute(sql, parameters)]

    def insert(self, table, **row):
        columns, placeholders = ", ".join(row), ", ".join("?" * len(row))
        sql = f"INSERT INTO {table} ({columns}) VALUES ({placeholders}) RETURNING *"
        return self.query(sql, *row.values())[0]

    def update(self, table, row_id, **changes):
        """Apply the changes that are not `None`, and return the row."""
        assignments = ", ".join(f"{column} = coalesce(?, {column})" for column in changes)
        sql = f"UPDATE {table} SET {assignments} WHERE id = ? RETURNING *"
        return self._require_row(self.query(sql, *changes.values(), row_id), table, row_id)

    def delete(self, table, row_id):
        rows = self.query(f"DELETE FROM {table} WHERE id = ? RETURNING *", row_id)
        return {"deleted": self._require_row(rows, table, row_id)}

    def fail_first_attempt(self, service):
        self._attempt_counts[service] += 1
        if self._attempt_counts[service] == 1:
            raise ConnectionError(f"The {service} is temporarily unavailable.")

    def list_rows(self):
        """Return all rows without their IDs, so that equal contents are an equal state."""
        tables = self.query("SELECT name FROM sqlite_schema WHERE type = 'table'")
        return [
            {"table": table["name"], **{key: row[key] for key in row if key != "id"}}
            for table in tables
            for row in self.query(f"SELECT * FROM {table['name']}")
        ]

    @staticmethod
    def _require_row(rows, table, row_id):
        if not rows:
            raise LookupError(f"There is no id {row_id} in {table}.")
        return rows[0]
