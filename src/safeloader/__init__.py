"""A drop-in PyTorch DataLoader that names the sample, file, transform or layer at fault."""

from ._errors import BatchAxisError, SafeLoaderError, SafeLoaderWarning, SampleError, SchemaError
from ._findings import Finding
from ._guard.api import guard
from ._loader.api import SafeDataLoader, safe_collate, wrap
from ._schema.api import Schema
