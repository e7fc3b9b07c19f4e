import subprocess
import sys

TWO_REPLICAS = """
import keras, tensorflow as tf
from segloader.workflow.hardware import Hardware

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
hardware = Hardware(("cpu:0", "cpu:1"))
with hardware.scope():
    strategy, weight = tf.distribute.get_strategy(), keras.Variable(0.0)
    optimizer = hardware.loss_scaled(keras.optimizers.SGD(1.0))
    optimizer.build([weight])

def replica(gradients):
    own = gradients[tf.distribute.get_replica_context().replica_id_in_sync_group]
    optimizer.apply([own * optimizer.dynamic_scale], [weight])

step = tf.function(lambda gradients: strategy.run(replica, (gradients,)))
for gradients in ([1, float("inf")], [float("nan"), 1], [1.0, 2]):
    step(tf.constant(gradients))
    print(float(weight.numpy()), int(optimizer.dynamic_scale.numpy()))
"""


def test_a_step_is_skipped_if_any_replica_overflowed():
    done = subprocess.run([sys.executable, "-c", TWO_REPLICAS], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["0.0 16384", "0.0 8192", "-3.0 8192"], done.stderr
