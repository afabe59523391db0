"""The one benchmark harness, behind `ait-diffusion bench`."""
