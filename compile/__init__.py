"""Checkpoint to bundle. Runs on build machines."""
