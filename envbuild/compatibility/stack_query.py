"""Define ``StackQuery``, which holds all the inputs of a search for stacks."""

from typing import Literal, NamedTuple

from msgspec import structs

from envbuild.compatibility.conda_frameworks import with_conda_frameworks
from envbuild.compatibility.requested_frameworks import (
    RequestedFramework,
    find_requested_frameworks,
)
from envbuild.compatibility.toolkit import asks_for_toolkit
from envbuild.matrix.tables import Matrix
from envbuild.model.request import Request
from envbuild.model.target import Machine


class StackQuery(NamedTuple):
    """Everything that decides which stacks fit. It is hashable, so results can be cached by it.

    To explain a refusal or to suggest an alternative, the resolver relaxes one part of the query
    and searches again.
    """

    frameworks: tuple[RequestedFramework, ...]
    request: Request
    """The request without its packages: only options such as ``python`` and ``as_of``."""
    machines: tuple[Machine, ...]
    vendor: bool
    """Whether to include builds that are only on a vendor's index, such as PyTorch's."""
    matrix: Matrix
    toolkit: Literal["runtime", "devel"] | None = None
    """What a query without a framework asks of CUDA: its libraries, nvcc too, or nothing."""

    def with_options(self, **options: object) -> "StackQuery":
        """Return the query with some fields of its request replaced."""
        return self._replace(request=structs.replace(self.request, **options))

    def for_any_machine(self) -> "StackQuery":
        """Return a copy that has no limits from GPUs or drivers, and allows vendors' indexes."""
        return self._replace(machines=(), vendor=True)


def build_stack_query(
    request: Request, machines: tuple[Machine, ...], *, vendor: bool, matrix: Matrix
) -> StackQuery:
    """Parse a request's requirements, and return the query for its stacks on these machines."""
    request = with_conda_frameworks(request, matrix)
    frameworks = tuple(find_requested_frameworks(request, matrix))
    query = StackQuery(frameworks, request.without_packages(), machines, vendor, matrix)
    if frameworks or not asks_for_toolkit(request):
        return query
    return query._replace(toolkit="devel" if request.devel else "runtime")
