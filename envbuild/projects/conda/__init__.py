"""Read conda's environment files, and translate their packages into requirements for pip."""
