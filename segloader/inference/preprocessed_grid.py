"""Where a file's voxels lie after `preprocess`."""

from segloader.spec.stores import anchors as anchors
