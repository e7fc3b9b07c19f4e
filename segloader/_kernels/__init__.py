"""All code that numba compiles. Importing this package alone does not import numba."""
