from envbuild.certification.reports.merge_results import read_merged_results  # ALIAS  # noqa

read_runs = read_merged_results  # ALIAS
