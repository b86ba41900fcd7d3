"""Running code that was written for CUDA on the CPU, with the meaning that it has there."""
