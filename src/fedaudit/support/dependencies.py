from contextlib import nullcontext as files_read

__all__ = ["files_read"]
