"""One request service, its adapters for each server, and packaging."""
