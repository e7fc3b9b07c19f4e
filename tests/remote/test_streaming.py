"""OME-Zarr predictions that go to a bucket."""

import numpy as np

import segloader as sl
from segloader.inference import blocks, score_folder
from tests.inference.scans import oracle, plain_spec, random_label, voxels
from tests.large import write_ome


def test_shards_share_a_volume_in_a_bucket(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", (6, 8, 40))
    label, out = random_label((6, 8, 70)), f"s3://{bucket.name}/out"
    path = write_ome(tmp_path / "a.ome.zarr", [label])
    cases, spec = [sl.Case("a", path, path)], plain_spec()
    loader = sl.TestLoader(cases, spec, max_voxels=2000)
    assert loader.predict(oracle, out, shard=(1, 2), tolerance=None).empty
    assert loader.predict(oracle, out, shard=(0, 2), tolerance=None)["dice_1"].item() == 1
    np.testing.assert_array_equal(voxels(sl.io.read_image(f"{out}/a.ome.zarr")), label)

    loader.predict(lambda images: oracle(2 - images), out, tolerance=None)  # takes the folder over
    assert score_folder(cases, spec, out, tolerance=None, max_voxels=2000)["dice_2"].item() == 0
