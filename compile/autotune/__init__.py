"""For each op and shape, the fastest kernel that matches the reference on this GPU."""
