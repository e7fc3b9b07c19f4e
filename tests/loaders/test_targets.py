from dataclasses import replace

import keras
import numpy as np
import pytest

import segloader as sl
from segloader.targets import Column, Image
from tests.scans import noise_case, raw_spec, train_loader, write_case

SHAPE = (4, 8, 8)


@pytest.fixture
def scan(tmp_path):
    label = np.random.default_rng(0).choice(np.array([0, 1, 2, 255], np.uint8), SHAPE)
    return write_case(tmp_path, "a", np.minimum(label, 3), label, Age="61.5", grade="high"), label


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 16, 17, 40])
@pytest.mark.filterwarnings("ignore::segloader.DataWarning")
def test_one_hot_is_numpys(tmp_path, count):
    label = np.random.default_rng(0).integers(0, count, (3, 5, 7), np.uint8)
    case = write_case(tmp_path, "a", np.indices(label.shape).sum(0).astype(np.float32), label)

    _, encoded = train_loader(case, sl.PatchSpec(label.shape, count))[0]
    np.testing.assert_array_equal(encoded, np.eye(count, dtype=np.float32)[label], strict=True)


def test_ignored_voxels_weigh_nothing_at_every_level(scan):
    case, label = scan
    spec = raw_spec(SHAPE, ignore_label=255, deep_supervision=[(1, 2, 2), (2, 4, 4)])
    _, labels, weights = train_loader(case, spec)[0]
    levels = [label, label[:, 1::2, 1::2], label[1::2, 2::4, 2::4]]
    for level, classes, weight in zip(levels, labels, weights, strict=True):
        np.testing.assert_array_equal(
            classes, np.where(level == 255, np.uint8(0), level), strict=True
        )
        np.testing.assert_array_equal(weight, np.float32(level != 255), strict=True)


def test_regions_overlap(scan):
    case, label = scan
    spec = sl.PatchSpec(SHAPE, 4, label_map={255: 3}, regions=[(1, 2, 3), (2, 3), (3,)])
    np.testing.assert_array_equal(train_loader(case, spec)[0][1], label[..., None] >= (1, 2, 3))


def test_columns_and_the_image_follow_their_case(tmp_path):
    cases = [
        noise_case(tmp_path, str(n), seed=n, Age=f"{n}.5", grade="ab"[n % 2]) for n in range(4)
    ]
    targets = {
        "years": Column("age"),
        "grade": Column("grade", classes=["b", "a"]),
        "same": Image(),
        "clean": Image(clean=True),
    }
    steps = [sl.augment.Brightness(shift=3)]
    loader = train_loader(cases, raw_spec(SHAPE, labels="one_hot"), array=steps, targets=targets)
    for step, (image, y) in enumerate(loader.dataset(4)):
        numbers = np.array([int(loader.plan(4 * step + k).case) for k in range(4)])
        assert set(y) == {"label", *targets}
        np.testing.assert_array_equal(y["years"], numbers[:, None] + 0.5)
        np.testing.assert_array_equal(y["grade"], np.eye(2)[1 - numbers % 2])
        np.testing.assert_array_equal(y["same"], image)
        np.testing.assert_allclose(y["clean"] + 3, image, atol=1e-4)


def test_bad_columns_are_named(scan):
    case, _ = scan
    spec = raw_spec(SHAPE, ignore_label=255)
    with pytest.raises(sl.DataError, match=r"no column 'size'.*Age"):
        train_loader(case, spec, targets={"x": Column("size")})
    cases = [
        replace(case, id=f"p{n}", columns={"age": text})
        for n, text in enumerate(["", "3", "nan", "1,5"])
    ]
    with pytest.raises(sl.DataError, match=r"(?s)3 of 4.*p0.*p2.*p3  has '1,5' for age"):
        train_loader(cases, spec, targets={"x": Column("age")})
    with pytest.raises(ValueError, match="the label's name"):
        train_loader(case, spec, targets={"label": Image()})


def dense(units, activation=None):
    return keras.layers.Dense(units, activation)


def pooled(x):
    return keras.layers.GlobalAveragePooling3D()(x)


CROSS, SPARSE = "categorical_crossentropy", "sparse_categorical_crossentropy"
HEADS = {"age": Column("age"), "grade": Column("grade", classes=["low", "high"]), "image": Image()}
KINDS = {
    "ignore": ({"ignore_label": 255}, None, lambda x: dense(3, "softmax")(x), CROSS),
    "regions": (
        {"label_map": {255: 0}, "regions": [(1, 2), (2,)]},
        None,
        lambda x: dense(2, "sigmoid")(x),
        "bce",
    ),
    "pyramid": (
        {"ignore_label": 255, "deep_supervision": 1, "labels": "sparse"},
        None,
        lambda x: [
            dense(3, "softmax")(x),
            dense(3, "softmax")(keras.layers.AveragePooling3D(2)(x)),
        ],
        [SPARSE] * 2,
    ),
    "slices": (
        {"label_map": {255: 0}, "shape": SHAPE[1:], "context": 1},
        None,
        lambda x: dense(3, "softmax")(x),
        CROSS,
    ),
    "heads": (
        {"ignore_label": 255},
        HEADS,
        lambda x: {
            "label": dense(3, "softmax")(x),
            "age": dense(1)(pooled(x)),
            "grade": dense(2, "softmax")(pooled(x)),
            "image": dense(1)(x),
        },
        {"label": CROSS, "age": "mae", "grade": CROSS, "image": "mse"},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_target_trains_with_a_stock_loss(scan, kind):
    options, targets, head, loss = KINDS[kind]
    keras.utils.set_random_seed(0)
    spec = sl.PatchSpec(**{"shape": SHAPE, "num_classes": 3, **options})
    train, valid = (
        make([scan[0]], spec, targets=targets) for make in (sl.TrainLoader, sl.ValidationLoader)
    )
    image = keras.Input(train.image_shape)
    model = keras.Model(image, head(image))
    model.compile(keras.optimizers.Adam(0.05), loss)
    history = model.fit(
        train.dataset(2), validation_data=valid.dataset(3), epochs=3, shuffle=False, verbose=0
    ).history
    falling = [
        values[-1] < values[0] for name, values in history.items() if name.startswith("val_")
    ]
    assert falling and all(falling)


def test_classes_match_whole_numbers_that_pandas_made_floats(tmp_path):
    targets = {"grade": Column("grade", classes=[0, 1])}
    assert (
        train_loader(noise_case(tmp_path, grade="1.0"), raw_spec(SHAPE), targets=targets)[0][1][
            "grade"
        ]
        == 1
    )
