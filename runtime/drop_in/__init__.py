"""What makes a Pipeline take the calls, callbacks and methods of diffusers' pipelines."""
