"""Tables held in memory: CSV and its kin, Parquet, DataFrames and Arrow tables."""
