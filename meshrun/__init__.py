"""A gin-configured, device-agnostic runner for T5 on Mesh TensorFlow."""

__version__ = "0.1.0"
