"""File formats. Each opens a file as a `Table`."""
