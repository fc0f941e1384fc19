"""Per-block measures of gradients, weights and updates, from each parameter's sum of squares."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from normlab.common.storage import Json


class ParameterMeasures:
    """Every array that the methods take has one number per parameter, in the order of `shapes`."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], n_layer: int) -> None:
        self.n_layer = n_layer
        self.sizes = np.array([math.prod(shape) for shape in shapes.values()], float)
        # For each kind of parameter, the (block, parameter) pairs that belong to it.
        self.kinds: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for index, (name, shape) in enumerate(shapes.items()):
            if not name.startswith("blocks."):
                continue
            _, layer, *path = name.split(".")
            kinds = ["all"]
            if len(shape) > 1:
                kinds += ["matrices", f"grad_norm_{path[-2]}"]
            elif slot := re.fullmatch(r"(\w+)\.(?:branch\.)?(\w+)_norm\.weight", ".".join(path)):
                kinds.append(f"gain_{slot[1]}_{slot[2]}")
            for kind in kinds:
                self.kinds[kind].append((int(layer), index))

    def _by_block(self, kind: str, values: np.ndarray) -> np.ndarray:
        layers, indices = zip(*self.kinds[kind], strict=True)
        return np.bincount(layers, values[list(indices)], self.n_layer)

    def of_gradients(self, squares: np.ndarray) -> Json:
        names = {"grad_norm": "all"} | {kind: kind for kind in self.kinds if kind.startswith("grad_norm_")}
        return {f"layer_{name}": np.sqrt(self._by_block(kind, squares)).tolist() for name, kind in names.items()}

    def of_weights(self, squares: np.ndarray, update_squares: np.ndarray) -> Json:
        """`squares` are from before the update."""
        with np.errstate(all="ignore"):  # a block without some norm gets NaN for its gain
            ratios = {"update_ratio": self._by_block("matrices", update_squares) / self._by_block("matrices", squares)}
            for kind in self.kinds:
                if kind.startswith("gain_"):
                    ratios[kind] = self._by_block(kind, squares) / self._by_block(kind, self.sizes)
        return {f"layer_{name}": np.sqrt(values).tolist() for name, values in ratios.items()}
