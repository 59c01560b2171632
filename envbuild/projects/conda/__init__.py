"""Read the files of conda and pixi, and map conda's package names to the Python index's."""
