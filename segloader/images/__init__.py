"""One file to and from voxels on a grid."""
