"""What differs between PostgreSQL, SQLite and any other DB-API database."""
