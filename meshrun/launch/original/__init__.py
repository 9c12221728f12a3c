"""The original's modes other than training. They read tasks, so they prepare in this process."""
