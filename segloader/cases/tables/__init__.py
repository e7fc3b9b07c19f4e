"""Lists of cases in CSV files, DataFrames and dataset.json."""
