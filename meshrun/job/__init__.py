"""A job: the plain data that preparing hands to running."""
