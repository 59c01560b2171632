"""Decide how to use a framework vendor's index, such as PyTorch's, that a ``-r`` file names."""

from dataclasses import replace

from envbuild.matrix.tables import Matrix
from envbuild.projects.pyproject.named_indexes import is_vendor_page, refuse_non_nvidia_indexes
from envbuild.projects.requirements_files import RequirementsFiles
from envbuild.util.secret_files import strip_url_secrets


def apply_vendor_page_rules(
    files: RequirementsFiles, mirrors_only: bool, matrix: Matrix
) -> tuple[RequirementsFiles, list[str]]:
    """Adjust the use of framework vendors' indexes, such as PyTorch's, in the ``-r`` files.

    If such an index is given as ``--index-url``, it becomes an extra index, so that the default
    index is still searched. With ``mirrors_only``, such indexes are dropped. Return the changed
    copy of ``files``, and a note if any index was dropped.
    """
    index_url = files.index_url
    extra_urls = files.extra_index_urls
    project_urls = [index.url for index in files.indexes]
    refuse_non_nvidia_indexes([index_url or "", *extra_urls, *files.find_links, *project_urls])
    if index_url and is_vendor_page(index_url, matrix):
        # A vendor's page lacks most other packages, and the builds that the default index has.
        extra_urls = [index_url, *extra_urls]
        index_url = None

    left_out = []
    if mirrors_only:
        all_urls = [*extra_urls, *files.find_links, *project_urls]
        left_out = [url for url in all_urls if is_vendor_page(url, matrix)]
    files = replace(
        files,
        index_url=index_url,
        extra_index_urls=[url for url in extra_urls if url not in left_out],
        find_links=[url for url in files.find_links if url not in left_out],
    )
    if not left_out:
        return files, []
    shown = ", ".join(dict.fromkeys(map(strip_url_secrets, left_out)))
    return files, [f"--mirrors-only leaves out these vendors' pages: {shown}"]
