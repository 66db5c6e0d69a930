"""Tables of rows, in Parquet, Arrow and JSON Lines."""
