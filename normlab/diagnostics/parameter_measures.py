"""Per-block measures of gradients, weights and updates, from each parameter's sum of squares."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from normlab.common.storage import Json
from normlab.model.roles import ParameterInfo

Members = list[tuple[int, int]]  # pairs of a block and the index of one of its parameters


class BlockParameters:
    """Every array that the methods take has one number per parameter."""

    def __init__(self, kinds: Mapping[str, Members], n_layer: int, sizes: Sequence[int] = ()) -> None:
        """Only the kind "all" is needed, and only `of_weights` needs the parameters' `sizes`."""
        self.kinds = kinds
        self.n_layer = n_layer
        self.sizes = np.array(sizes, float)

    @classmethod
    def by_role(cls, parameters: Sequence[ParameterInfo], n_layer: int) -> Self:
        """The role says how a parameter is measured. Its name only labels the measure."""
        kinds: dict[str, Members] = defaultdict(list, all=[])
        for index, parameter in enumerate(parameters):
            if parameter.block is None:
                continue
            member = (parameter.block, index)
            kinds["all"].append(member)
            path = parameter.name.removesuffix(".weight").split(".")[2:]  # within the block
            if parameter.role == "matrix":
                kinds["matrices"].append(member)
                kinds[f"grad_norm_{path[-1] if path else 'weight'}"].append(member)
            elif parameter.role == "gain":
                words = [part.removesuffix("_norm") for part in path if part not in ("branch", "gain")]
                kinds[f"gain_{'_'.join(words) or 'block'}"].append(member)
        return cls(dict(kinds), n_layer, [parameter.size for parameter in parameters])

    def _by_block(self, kind: str, values: np.ndarray) -> np.ndarray:
        blocks, indices = np.array(self.kinds[kind], int).reshape(-1, 2).T
        return np.bincount(blocks, values[indices], self.n_layer)

    def of_gradients(self, squares: np.ndarray) -> Json:
        names = {"grad_norm": "all"} | {kind: kind for kind in self.kinds if kind.startswith("grad_norm_")}
        return {f"layer_{name}": np.sqrt(self._by_block(kind, squares)).tolist() for name, kind in names.items()}

    def of_weights(self, squares: np.ndarray, update_squares: np.ndarray) -> Json:
        """`squares` are from before the update."""
        ratios = {}
        with np.errstate(all="ignore"):  # a block without some norm gets NaN for its gain
            for kind in self.kinds:
                if kind == "matrices":
                    ratios["update_ratio"] = self._by_block(kind, update_squares) / self._by_block(kind, squares)
                elif kind.startswith("gain_"):
                    ratios[kind] = self._by_block(kind, squares) / self._by_block(kind, self.sizes)
        return {f"layer_{name}": np.sqrt(values).tolist() for name, values in ratios.items()}
