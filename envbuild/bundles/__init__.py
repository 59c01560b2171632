"""Bug reports that can be run: ``repro`` packs a bundle, and ``replay`` and ``bisect`` run it.

``repro`` starts in ``draft`` and continues in ``capture``. ``replay`` is ``replay_bundle``, and
``bisect`` is ``bisection``. All three run the command in a ``sandbox``.
"""
