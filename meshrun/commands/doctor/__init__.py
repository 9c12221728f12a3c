"""`meshrun doctor`: checks this machine's accelerators and libraries."""
