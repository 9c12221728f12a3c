"""From a request to a job, in stages: config, machine, vocabulary, data, plan.

`inheritance` and `situation` import no TensorFlow, so a launch can use them before preparing.
"""
