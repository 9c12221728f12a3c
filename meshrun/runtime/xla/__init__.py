"""Places a job's programs on a mesh of devices, and compiles them."""
