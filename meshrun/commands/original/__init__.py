"""The original's `run.mode` values and its --use_model_api."""
