import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit, softmax

from segloader.training import Dice, DiceCrossEntropy

REGIONS = ((1, 2), (2,))


@pytest.fixture(params=[(6, 5), (4, 6, 5)], ids=["2D", "3D"])
def batch(request):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, (2, *request.param)).astype(np.uint8)
    return labels, rng.normal(size=(*labels.shape, 3)).astype(np.float32)


def members(labels):
    return np.stack([np.isin(labels, region) for region in REGIONS], -1).astype(np.float32)


def monai_loss(true, logits, **options):
    losses, torch = pytest.importorskip("monai.losses"), pytest.importorskip("torch")
    true, logits = (torch.tensor(a, dtype=torch.float32).movedim(-1, 1) for a in (true, logits))
    entropy = torch.nn.functional.cross_entropy
    if options.get("sigmoid"):
        entropy = torch.nn.functional.binary_cross_entropy_with_logits
    return float(losses.DiceLoss(**options)(logits, true)), float(entropy(logits, true))


@pytest.mark.parametrize("batch_dice", [True, False])
def test_loss_equals_monai_for_every_form_of_label(batch, batch_dice):
    labels, logits = batch
    one_hot = np.eye(3)[labels]
    dice, entropy = monai_loss(
        one_hot, logits, softmax=True, include_background=False, batch=batch_dice
    )
    options = {"batch_dice": batch_dice, "dice_weight": 2, "cross_entropy_weight": 0.5}
    for true in (labels, labels[..., None], one_hot):
        for output, from_logits in ((logits, True), (softmax(logits, -1), False)):
            loss = DiceCrossEntropy(from_logits=from_logits, **options)(true, output)
            assert float(loss) == pytest.approx(2 * dice + entropy / 2, rel=1e-4)


def test_loss_with_regions_or_one_channel_equals_monai(batch):
    labels, logits = batch
    binary = (labels == 1).astype(np.uint8)
    for regions, dense, forms in (
        (REGIONS, members(labels), [labels]),
        (None, binary[..., None], [binary, np.eye(2)[binary]]),
    ):
        output = logits[..., : dense.shape[-1]]
        expected = pytest.approx(sum(monai_loss(dense, output, sigmoid=True, batch=True)), rel=1e-4)
        for true in (dense, *forms):
            assert float(DiceCrossEntropy(regions=regions)(true, expit(output))) == expected
            loss = DiceCrossEntropy(regions=regions, from_logits=True)
            assert float(loss(true, output)) == expected


def test_voxels_of_weight_zero_are_as_good_as_cut_off(batch):
    labels, logits = batch
    weights = np.ones(labels.shape, np.float32)
    weights[:, 2:] = 0
    loss, variable = DiceCrossEntropy(from_logits=True), tf.Variable(logits)
    with tf.GradientTape() as tape:
        value = loss(labels, variable, weights)
    assert float(value) == pytest.approx(float(loss(labels[:, :2], logits[:, :2])), rel=1e-5)
    gradient = tape.gradient(value, variable).numpy()
    assert gradient[:, :2].all()
    assert not gradient[:, 2:].any()
    assert float(loss(labels, logits, 0 * weights)) == 0
    by_patch = float(loss(labels, logits, np.array([0.0, 1.0])))
    assert by_patch == pytest.approx(float(loss(labels[1:], logits[1:])), rel=1e-5)


def test_half_precision_outputs_do_not_overflow():
    labels = np.ones((1, 400, 400), np.uint8)
    output = np.eye(2, dtype=np.float16)[labels]
    assert float(DiceCrossEntropy()(labels, output)) == pytest.approx(0, abs=1e-5)
    assert float(Dice(2)(labels, output)["dice"]) == 1


def hard_dice(a, b):
    return 2 * (a & b).sum() / (a.sum() + b.sum())


@pytest.mark.parametrize("sparse", [True, False])
def test_metric_pools_batches_and_honours_weights(batch, sparse):
    labels, logits = batch
    known = np.random.default_rng(1).random(labels.shape) < 0.7
    metric = Dice(3)
    for i in (slice(0, 1), slice(1, 2)):
        metric.update_state(labels[i] if sparse else np.eye(3)[labels[i]], logits[i], known[i])
    one, two = (hard_dice(labels[known] == c, logits.argmax(-1)[known] == c) for c in (1, 2))
    expected = {"dice": (one + two) / 2, "dice_1": one, "dice_2": two}
    assert {k: float(v) for k, v in metric.result().items()} == pytest.approx(expected)


def test_metric_scores_regions(batch):
    labels, logits = batch[0], batch[1][..., :2]
    expected = pytest.approx(hard_dice(labels > 0, logits[..., 0] > 0))
    assert float(Dice(3, regions=REGIONS)(members(labels), expit(logits))["dice_1+2"]) == expected
    assert float(Dice(3, regions=REGIONS, from_logits=True)(labels, logits)["dice_1+2"]) == expected


def test_metric_leaves_an_absent_class_out_of_the_mean():
    labels = np.array([[[0, 1], [1, 0]]])
    scores = Dice(3)(labels, np.eye(3)[labels])
    assert float(scores["dice"]) == 1
    assert np.isnan(scores["dice_2"])


def test_shapes_that_do_not_fit_are_explained(batch):
    labels, logits = batch
    with pytest.raises(ValueError, match="one channel per class"):
        DiceCrossEntropy()(np.eye(4)[labels], logits)
    with pytest.raises(ValueError, match="3 channels for 2 regions"):
        DiceCrossEntropy(regions=REGIONS)(labels, logits)
    with pytest.raises(ValueError, match="num_classes is 4"):
        Dice(4)(labels, logits)


@pytest.mark.parametrize("regions", [None, REGIONS])
def test_both_train_and_come_back_with_a_saved_model(tmp_path, regions):
    keras.utils.set_random_seed(0)
    labels = np.random.default_rng(0).integers(0, 3, (4, 6, 6)).astype(np.uint8)
    images, weights = np.eye(3, dtype=np.float32)[labels], np.ones(labels.shape, np.float32)
    labels[:, 0], weights[:, 0] = 0, 0  # wrong labels, which must not count
    data = tf.data.Dataset.from_tensor_slices((images, labels, weights)).batch(3)
    model = keras.Sequential([keras.Input((6, 6, 3)), keras.layers.Dense(2 if regions else 3)])
    model.compile(
        keras.optimizers.Adam(0.2),
        DiceCrossEntropy(from_logits=True, regions=regions, dice_weight=0.5),
        weighted_metrics=[Dice(3, regions=regions, from_logits=True)],
        jit_compile=bool(regions),
    )
    best = keras.callbacks.ModelCheckpoint(tmp_path / "m.keras", "dice", save_best_only=True)
    model.fit(data.repeat(10), epochs=2, shuffle=False, verbose=0, callbacks=[best])
    assert best.best == 1
    scores = keras.saving.load_model(tmp_path / "m.keras").evaluate(
        data, verbose=0, return_dict=True
    )
    assert scores == pytest.approx(model.evaluate(data, verbose=0, return_dict=True))
    assert scores["dice_2"] == 1


@pytest.mark.parametrize("wrap", [lambda loss: loss, tf.function], ids=["eager", "graph"])
def test_values_that_do_not_fit_the_loss_are_refused(batch, wrap):
    labels, logits = batch
    for true, output, advice in (
        (members(labels), expit(logits[..., :2]), "regions=spec.regions"),
        (labels, softmax(logits[..., :2], -1), "a channel per class"),
        (labels, logits, "from_logits=True"),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError, match=advice):
            wrap(DiceCrossEntropy())(true, output)


def test_the_loss_runs_under_xla(batch):
    labels, output, loss = batch[0], softmax(batch[1], -1), DiceCrossEntropy()
    compiled = tf.function(loss, jit_compile=True)(labels, output)
    assert float(compiled) == pytest.approx(float(loss(labels, output)), rel=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("sigmoid", [False, True], ids=["softmax", "sigmoid"])
def test_a_confidently_wrong_voxel_keeps_its_gradient(sigmoid, graph, dtype):
    loss = DiceCrossEntropy(regions=((1,), (2,)) if sigmoid else None, dice_weight=0)

    def step(logits):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            output = (keras.activations.sigmoid if sigmoid else keras.activations.softmax)(logits)
            if graph:
                output = tf.cast(tf.reshape(output, (1, 1, 1, 2)), "float32")
            value = loss(np.full((1, 1, 1), 1 + sigmoid), output)
        return value, tf.cast(tape.gradient(value, logits), "float32")

    value, gradient = (tf.function(step) if graph else step)(tf.constant([[[[200, -200]]]], dtype))
    size = 0.5 if sigmoid else 1
    assert float(value) == pytest.approx(400 * size)
    assert gradient.numpy().ravel() == pytest.approx([size, -size])


def test_probabilities_without_usable_logits_are_taken_as_they_are(batch):
    labels, logits = batch
    loss = DiceCrossEntropy(dice_weight=0)
    output = keras.activations.softmax(tf.constant(logits[..., :2]))
    regions = DiceCrossEntropy(regions=REGIONS)
    assert float(regions(labels, output)) == pytest.approx(float(regions(labels, output.numpy())))
    assert float(loss([[[1]]], softmax(np.float32([[[[50, 0]]]]), -1))) == pytest.approx(50)
