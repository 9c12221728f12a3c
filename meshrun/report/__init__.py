"""`meshrun report`: model directories as one HTML page."""
