"""Imported by the original so that it does not update weights while backprop reads them."""

import tensorflow.compat.v1 as tf

tf.enable_resource_variables()
