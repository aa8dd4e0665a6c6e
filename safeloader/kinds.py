"""What a field means. A kind stands in a schema where a shape may, and brings its own checks."""

from ._schema.kinds.audio import Audio
from ._schema.kinds.base import Field, Kind, Problem
from ._schema.kinds.boxes import Boxes
from ._schema.kinds.columns import Columns
from ._schema.kinds.image import Image
from ._schema.kinds.mask import Mask
from ._schema.kinds.tokens import Tokens

__all__ = ["Audio", "Boxes", "Columns", "Field", "Image", "Kind", "Mask", "Problem", "Tokens"]
