"""Rows of a query on PostgreSQL, SQLite or any DB-API connection."""
