"""Tables as people save them: CSV and its kin, Excel and Parquet."""
