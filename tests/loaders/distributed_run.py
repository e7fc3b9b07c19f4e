"""One process of test_distribute.py: `python distributed_run.py MODE FOLDER OUTPUT`."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

mode, folder, output = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
if mode == "mirrored":
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
else:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()

import keras  # noqa: E402 (the strategy must come before any other use of TensorFlow)

from segloader.training import ResumeStream  # noqa: E402
from tests.loaders.test_distribute import BATCH, made, make_loader, make_model  # noqa: E402

train = make_loader(folder / "cache")
with strategy.scope():
    model = make_model()
    model.optimizer.build(model.trainable_variables)


@tf.function
def step(batch):
    def replica(image, label):
        with tf.GradientTape() as tape:
            losses = keras.losses.categorical_crossentropy(label, model(image, training=True))
            loss = tf.reduce_mean(losses) / strategy.num_replicas_in_sync
        gradients = tape.gradient(loss, model.trainable_variables)
        model.optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    strategy.run(replica, args=batch)


if mode == "mirrored":
    start, results = model.get_weights(), []
    for dataset in (train.distribute(strategy, BATCH), train.dataset(BATCH)):
        model.set_weights(start)
        model.fit(dataset, epochs=2, shuffle=False, verbose=0, callbacks=[ResumeStream(dataset)])
        results += model.get_weights()
    np.savez(output, *results)
else:
    dataset = train.distribute(strategy, BATCH)
    steps = [sum(step(batch) is None for batch in dataset) for _ in range(2)]
    first_run = list(made)
    resumed = [
        strategy.experimental_local_results(image)[0]
        for image, _ in train.distribute(strategy, BATCH, start_step=3)
    ]
    np.savez(output, *model.get_weights(), steps=steps, made=first_run, resumed=resumed)
