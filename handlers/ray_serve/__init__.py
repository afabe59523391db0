"""Ray Serve: the deployment, OpenAI's image API, and a launcher for one machine."""
