"""The second engine, TPUEstimator on TensorFlow 2.15."""
