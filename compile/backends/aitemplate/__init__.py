"""The AITemplate back end, for CUDA. AITemplate itself is imported only by a build's child process."""
