"""The processes of test_distribute.py: `python distributed_run.py FOLDER ADDRESS ADDRESS`."""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from segloader.training import ResumeStream
from tests.loaders.test_distribute import BATCH, made, make_loader, make_model


def prepared(strategy, folder):
    with strategy.scope():
        model = make_model()
        model.optimizer.build(model.trainable_variables)
    return make_loader(folder / "cache"), model


def mirrored(folder):
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    train, model = prepared(strategy, folder)
    start, results = model.get_weights(), []
    for dataset in (train.distribute(strategy, BATCH), train.dataset(BATCH)):
        model.set_weights(start)
        model.fit(dataset, epochs=2, shuffle=False, verbose=0, callbacks=[ResumeStream(dataset)])
        results += model.get_weights()
    np.savez(folder / "mirrored.npz", *results)


def worker(folder, addresses, index, others_ended):
    task = {"type": "worker", "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    train, model = prepared(strategy, folder)

    def replica(image, label):
        with tf.GradientTape() as tape:
            losses = keras.losses.categorical_crossentropy(label, model(image, training=True))
            loss = tf.reduce_mean(losses) / strategy.num_replicas_in_sync
        gradients = tape.gradient(loss, model.trainable_variables)
        model.optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    @tf.function
    def step(batch):
        strategy.run(replica, args=batch)

    dataset = train.distribute(strategy, BATCH)
    steps = [sum(step(batch) is None for batch in dataset) for _ in range(2)]
    results = {"steps": steps, "made": list(made)}
    results["resumed"] = [
        strategy.experimental_local_results(image)[0]
        for image, _ in train.distribute(strategy, BATCH, start_step=3)
    ]
    np.savez(folder / f"{index}.npz", *model.get_weights(), **results)
    if index == 0:  # it coordinates, so the other aborts if this one ends first
        others_ended.wait(240)


if __name__ == "__main__":
    folder, addresses = Path(sys.argv[1]), sys.argv[2:]
    # Forks share the imports. Those do not start TensorFlow, or the strategies would refuse.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    ended = context.Event()
    jobs = [(mirrored, [folder]), *((worker, [folder, addresses, n, ended]) for n in (1, 0))]
    processes = [context.Process(target=job, args=given, daemon=True) for job, given in jobs]
    for process in processes:
        process.start()
    for process in processes:
        if process is processes[-1]:
            ended.set()
        process.join(240)
        assert process.exitcode == 0
