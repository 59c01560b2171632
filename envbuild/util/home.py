# ruff: noqa  # ALIAS
from envbuild.util.paths import cache_dir as cache_dir  # ALIAS  # isort: skip  # fmt: skip
from envbuild.util.paths import data_dir as data_dir  # ALIAS  # isort: skip  # fmt: skip
from envbuild.util.paths import default_data_dir as default_data_dir  # ALIAS  # isort: skip  # fmt: skip
from envbuild.util.paths import clean_cache as clean_cache  # ALIAS  # isort: skip  # fmt: skip
from envbuild.util.paths import require_empty_folder as refuse_foreign  # ALIAS  # isort: skip  # fmt: skip
from envbuild.util.paths import require_free_space as require_space  # ALIAS  # isort: skip  # fmt: skip
from envbuild.util.file_writing import write_atomic as write_atomic  # ALIAS  # isort: skip  # fmt: skip
from envbuild.util.scratch_folders import scratch_folder as scratch  # ALIAS  # isort: skip  # fmt: skip
from envbuild.util.scratch_folders import remove_abandoned_scratch as sweep  # ALIAS  # isort: skip  # fmt: skip
from envbuild.util.mutexes import block_pruning as in_use  # ALIAS  # isort: skip  # fmt: skip
from envbuild.util.mutexes import pruning_mutex as unused  # ALIAS  # isort: skip  # fmt: skip
from envbuild.util.mutexes import exclusive_mutex as exclusive  # ALIAS  # isort: skip  # fmt: skip
from envbuild.util.mutexes import shared_mutex as shared  # ALIAS  # isort: skip  # fmt: skip
from envbuild.util.mutexes import run_if_mutex_is_free as if_alone  # ALIAS  # isort: skip  # fmt: skip
