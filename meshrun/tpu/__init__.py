"""`meshrun tpu`, which runs a command on TPU VMs through gcloud.

It uses only the standard library, so that it also runs from a bare checkout on a laptop.
"""
