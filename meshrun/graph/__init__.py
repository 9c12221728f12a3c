"""TensorFlow and Mesh-TF: the model's graphs, their lowering to portable programs, and tasks."""
