"""Export to a table of SQLite, PostgreSQL or ClickHouse."""
