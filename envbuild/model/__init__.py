"""The values that the pipeline passes along: Request, Target, Stack, Lock and Certificate."""
