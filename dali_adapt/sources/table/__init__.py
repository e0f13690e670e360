"""Tables: CSV and its kin, Parquet and Arrow files, DataFrames and Arrow tables."""
