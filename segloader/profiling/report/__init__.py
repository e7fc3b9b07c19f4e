"""Charts, pictures and pages, and the `segloader profile` command that writes them."""
