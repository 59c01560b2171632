"""Lock a request that has conda packages: those first, and then the wheels on top of them."""
