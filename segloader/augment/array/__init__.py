"""Steps that change a patch's intensities."""
