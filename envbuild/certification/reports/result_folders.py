from envbuild.certification.reports.merge_results import (
    read_merged_results as read_merged_results,  # ALIAS
)

read_runs = read_merged_results  # ALIAS
