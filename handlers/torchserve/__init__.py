"""TorchServe: the handler, the model archive and a launcher."""
