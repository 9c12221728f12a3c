"""From a request to a job, in stages: config, machine, vocabulary, data, plan.

`situation` imports no TensorFlow, so a launch can use it before preparing.
"""
