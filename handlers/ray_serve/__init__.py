"""Ray Serve: the deployment, and a launcher for one machine."""
