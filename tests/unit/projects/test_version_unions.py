"""One specifier for several ranges allows no version that none of them does."""

from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet

from envbuild.projects.pyproject.poetry_versions import parse_poetry_constraint
from envbuild.projects.version_unions import join_alternatives

VERSIONS = [".".join(parts) for parts in product("0123", "0123", "012")]
RELEASES = st.lists(st.sampled_from("012"), min_size=1, max_size=3).map(".".join)
FORMS = st.sampled_from(["^{}", "~{}", ">={}", "<{}", "<={}", "{}", "!={}", "{}.*", ">={} <{}"])
RANGES = st.builds(str.format, FORMS, RELEASES, RELEASES)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(RANGES, min_size=2, max_size=3))
def test_the_joined_specifier_allows_the_same_versions_or_says_that_it_allows_fewer(ranges):
    alternatives = parse_poetry_constraint("a", " || ".join(ranges))
    specifiers = [SpecifierSet(",".join(clauses)) for clauses in alternatives]
    wanted = {version for specifier in specifiers for version in specifier.filter(VERSIONS)}
    joined = join_alternatives(alternatives)
    allowed = set(SpecifierSet(joined.specifier).filter(VERSIONS))
    assert allowed == wanted if joined.is_exact else allowed <= wanted
