"""Room for what grows with the rows, and so must stay out of memory."""

import sqlite3


def scratch_database() -> sqlite3.Connection:
    """SQLite keeps a database without a name in a temporary file, which not even a killed process leaves behind."""
    database = sqlite3.connect("")
    database.execute("PRAGMA journal_mode = OFF")
    database.execute("PRAGMA temp_store = FILE")
    return database
