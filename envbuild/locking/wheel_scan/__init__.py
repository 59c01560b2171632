"""Read the GPU code in a wheel by range requests, and judge it before the wheel is downloaded."""
