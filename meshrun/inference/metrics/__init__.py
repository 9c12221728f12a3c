"""Metrics of predicted text."""
