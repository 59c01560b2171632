"""The vendors' own download pages, which requirements files name in passing."""

from dataclasses import replace

from envbuild.model.request import without_secrets
from envbuild.projects.pyproject.named_indexes import check_hardware, is_vendor_page
from envbuild.projects.requirements_files import Requirements


def with_reachable_pages(files: Requirements, mirrors_only: bool) -> tuple[Requirements, list[str]]:
    """The files with the sources to use, and a note on those that are left out."""
    index, extras = files.index_url, files.extra_index_urls
    named = [each.url for each in files.indexes]
    check_hardware([index or "", *extras, *files.find_links, *named])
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
