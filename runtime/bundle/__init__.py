"""The bundle format, which is the contract between a build and the runtime."""
