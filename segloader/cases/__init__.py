"""From a CSV file, DataFrame, folder or dataset.json to cases, and splits of them."""
