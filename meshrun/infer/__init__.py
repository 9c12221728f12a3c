"""Using a trained model: batching, predicting, scoring and measuring."""
