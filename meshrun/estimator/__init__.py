"""The second engine: the real TPUEstimator, for machines on TensorFlow 2.15."""
