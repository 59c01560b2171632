"""The vendors' own download pages, which requirements files name in passing."""

from dataclasses import replace

from envbuild.matrix.tables import GLOBAL, Matrix
from envbuild.model.request import without_secrets
from envbuild.projects.pyproject.named_indexes import is_vendor_page, refuse_non_nvidia_indexes
from envbuild.projects.requirements_files import RequirementsFiles


def apply_vendor_page_rules(
    files: RequirementsFiles, mirrors_only: bool, matrix: Matrix = GLOBAL
) -> tuple[RequirementsFiles, list[str]]:
    """The files with the sources to use, and a note on those that are left out."""
    index, extras = files.index_url, files.extra_index_urls
    named = [each.url for each in files.indexes]
    refuse_non_nvidia_indexes([index or "", *extras, *files.find_links, *named])
    if index and is_vendor_page(index):
        # It holds few other packages, and not the builds that the default index has.
        extras, index = [index, *extras], None
    left = [url for url in (*extras, *files.find_links) if mirrors_only and is_vendor_page(url)]
    kept = replace(
        files,
        index_url=index,
        extra_index_urls=[url for url in extras if url not in left],
        find_links=[url for url in files.find_links if url not in left],
    )
    left += [url for url in named if mirrors_only and is_vendor_page(url)]
    shown = ", ".join(dict.fromkeys(map(without_secrets, left)))
    return kept, [f"--mirrors-only leaves out these vendors' pages: {shown}"] if left else []


with_reachable_pages = apply_vendor_page_rules  # ALIAS
