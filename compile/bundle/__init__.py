"""What a build writes beside its modules, and how the folder is put in place."""
