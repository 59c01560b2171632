"""Give an image the CUDA that its packages need, or that the request asks for."""
