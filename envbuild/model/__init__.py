"""The values that the pipeline passes along, such as Request, Target, Stack and Lock."""
