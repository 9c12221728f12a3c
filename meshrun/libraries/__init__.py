"""How meshrun finds, imports, silences and patches other libraries."""
