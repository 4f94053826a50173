"""Types of whole numbers. msgspec checks the bounds when it reads stored data."""

from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

Count = Annotated[int, msgspec.Meta(ge=0, le=2**60)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**60)]
Signed = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]

Numbers = NDArray[np.int64]
