"""The command line. Importing it loads neither TensorFlow nor jax."""
