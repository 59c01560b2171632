"""``envbuild init``: write a project file for the current folder."""

from envbuild.cli.options.common import JsonOption
from envbuild.cli.options.request_options import RequestOptions
from envbuild.cli.output.printing import print_copyable_field, print_json


def init_command(request: RequestOptions, as_json: JsonOption = False) -> int:
    """Write an envbuild.toml that names this folder's dependency files and the target GPU.

    The target is this machine's GPU, unless you give one. Requirements and other options are
    written to the file too. An existing file is never overwritten.
    """
    from envbuild.cli.output.progress_line import PlainProgress
    from envbuild.inputs.new_project_file import write_project_file
    from envbuild.matrix.tables import load_matrix

    path = write_project_file(request.to_arguments(), load_matrix(), PlainProgress())
    if as_json:
        print_json({"file": str(path.absolute())})
        return 0
    print_copyable_field("Wrote", str(path))
    print_copyable_field("Next", "envbuild lock")
    return 0
