"""What the host has, and what the runtime can use."""
