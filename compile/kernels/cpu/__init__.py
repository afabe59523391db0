"""GEMMs and convolutions for a CPU, as library calls between loops that Inductor generates."""
