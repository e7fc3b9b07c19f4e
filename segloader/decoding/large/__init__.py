"""Cases that are read in place, by region: their views, and what is learnt of them beforehand."""
