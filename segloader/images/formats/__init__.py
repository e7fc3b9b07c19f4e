"""One module for each family of formats. Each has `read(source: Source) -> Scan`."""
