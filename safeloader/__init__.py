"""A drop-in PyTorch DataLoader that names the sample, file, transform or layer at fault."""

from ._core.errors import BatchAxisError, SafeLoaderError, SafeLoaderWarning, SampleError, SchemaError
from ._core.findings import Finding
from ._core.version import VERSION
from ._guard.api import explain, guard
from ._loader.api import SafeDataLoader, safe_collate, wrap
from ._report.exclude import exclude
from ._report.report import Report
from ._scan.api import scan
from ._schema.api import Schema

__version__ = VERSION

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
    "explain",
    "guard",
    "safe_collate",
    "scan",
    "wrap",
]
