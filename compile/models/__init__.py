"""A checkpoint's networks: how each is called, which modules it becomes, and at what shapes."""
