"""Create and run bundles: archives that hold a failing command and its environment.

``envbuild repro`` packs a bundle, using the modules ``draft`` and then ``capture``. ``envbuild
replay`` (in ``replay_bundle``) and ``envbuild bisect`` (in ``bisection``) run a bundle. All three
run the failing command in the isolated container that ``sandbox`` sets up.
"""
