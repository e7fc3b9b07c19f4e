"""From a case's files to checked arrays on one grid, with their statistics."""
