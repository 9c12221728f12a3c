"""`meshrun export`. The formats are listed in `models/export_formats.py`."""
