"""Choose releases of the packages with GPU code, such as vLLM, that run on the target."""
