"""A drop-in PyTorch DataLoader that names the sample, file, transform or layer at fault."""

from ._errors import BatchAxisError, SafeLoaderError, SafeLoaderWarning, SampleError, SchemaError
from ._findings import Finding
from ._guard.api import guard
from ._loader.api import SafeDataLoader, safe_collate, wrap
from ._scan.api import scan
from ._scan.exclude import exclude
from ._scan.report import Report
from ._schema.api import Schema

__version__ = "0.1.0"

__all__ = [
    "BatchAxisError",
    "Finding",
    "Report",
    "SafeDataLoader",
    "SafeLoaderError",
    "SafeLoaderWarning",
    "SampleError",
    "Schema",
    "SchemaError",
    "exclude",
    "guard",
    "safe_collate",
    "scan",
    "wrap",
]
