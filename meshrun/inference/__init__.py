"""Uses a trained model: predicts, scores and evaluates."""
