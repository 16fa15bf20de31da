"""Show what the cache holds, or trim it.

python cache.py
python cache.py --trim
"""

from dataclasses import dataclass

from slmkit.common.command import run_command
from slmkit.common.flags import read_options
from slmkit.runs.cache import describe, list_entries, remove
from slmkit.settings.request import cache_folder


@dataclass(frozen=True, kw_only=True)
class Options:
    """The cache"""

    trim: bool = False
    """Delete all but the shards that a run still uses. The rest is made again when it is needed."""
    all: bool = False
    """Delete those too. A run then resumes only if its files still give the same shards."""
    cache_dir: str | None = None
    """The cache's folder. By default it is $SLMKIT_CACHE or ~/.cache/slmkit."""


def main(argv: list[str]) -> None:
    options = read_options(Options, argv, __doc__)
    cache = cache_folder(options.cache_dir)
    if options.trim or options.all:
        unused = [entry for entry in list_entries(cache) if options.all or not entry.in_use]
        remove(cache, unused)
        print(f"deleted {sum(entry.size for entry in unused) / 1e6:,.1f} MB")
    print(f"{cache}\n{describe(list_entries(cache))}")


if __name__ == "__main__":
    run_command(main)
