"""--report_to: mirrors a run's settings, metrics and samples in W&B and MLflow."""
