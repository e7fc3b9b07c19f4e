"""Steps that change where a patch's voxels come from. They compose into one interpolation."""
