from envbuild.refresh.overlay_writer import save_overlay as save  # ALIAS  # noqa
