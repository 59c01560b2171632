from envbuild.refresh.row_builder import non_default_fields as fields_of  # ALIAS  # noqa
