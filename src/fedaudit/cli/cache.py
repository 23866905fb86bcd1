"""`fedaudit cache`: say what is kept between runs, or delete it."""

from rich.console import Console
from rich.filesize import decimal

from fedaudit.jobs.cache import FOLDER_VARIABLE, Cache


def show_cache(clear: bool, console: Console) -> None:
    cache = Cache()
    usage = cache.usage()
    jobs, data = usage["jobs"], usage["data"]
    if clear:
        cache.clear()
        lines = [f"Deleted {decimal(jobs.bytes + data.bytes)} from {cache.folder}."]
    else:
        lines = [
            f"The cache is in {cache.folder}. Set {FOLDER_VARIABLE} to keep it elsewhere.",
            f"  Finished jobs: {jobs.files:,} ({decimal(jobs.bytes)})",
            f"  Decoded data: {decimal(data.bytes)}",
            "It is as sensitive as your data. To delete it: fedaudit cache --clear",
        ]
    for line in lines:
        console.print(line, markup=False, emoji=False, highlight=False, soft_wrap=True)
