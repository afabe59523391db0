"""Bundle to images. Never imports the compiler, Triton or AITemplate."""
