"""From a CSV file, DataFrame or dataset.json to cases, and splits of them."""
