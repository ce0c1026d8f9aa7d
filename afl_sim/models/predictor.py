"""A trained model that takes examples as the data has them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from afl_sim.base import cells, errors
from afl_sim.data import Data
from afl_sim.models import modes


class Predictor(nnx.Module):
    """Calling it preprocesses a batch of examples, and gives the model's outputs.

    It comes from `Run.predictor` or `Simulation.predictor`, and you never construct one.

    Attributes:
        model: your Flax model with its trained weights, set for evaluation.
        class_names: what the data calls each output, or None.
    """

    def __init__(self, model: Any, data: Data, postprocess: Callable[[Any], Any] | None) -> None:
        self.model, self._preprocess, self._postprocess = model, data.preprocess, postprocess
        self.class_names = data.class_names and tuple(data.class_names)
        self._features = tuple(data.feature_names or ())
        self._kinds = tuple((key, (x.shape[1:], x.dtype)) for key, x in data.test.items())

    def __call__(self, x: Any, **further: Any) -> Any:
        taken = getattr(self.model, "input_names", None)
        taken = modes.input_names(self.model) if taken is None else taken
        if absent := [key for key, _ in self._kinds if key in taken and key not in further]:
            raise errors.InputError(f"The model also takes {absent[0]}: give it as {absent[0]}=...")
        x = jnp.asarray(self._by_name(x) if hasattr(x, "columns") else x)
        if not isinstance(x, jax.core.Tracer) and (gaps := ~np.isfinite(x)).any():
            raise errors.InputError(
                f"Example {np.argwhere(gaps)[0][0]} has a missing or infinite value. For a table, "
                "run.predict fills such gaps."
            )
        batch = modes.zeros(dict(self._kinds), len(x))
        like, is_float = batch["x"], jnp.issubdtype(x.dtype, jnp.floating)
        if x.shape == like.shape[:-1] and like.shape[-1] == 1:
            x = x[..., None]
        # A sequence of ids may have any length.
        is_free = like.ndim == x.ndim == 2 and jnp.issubdtype(like.dtype, jnp.signedinteger)
        if (x.shape != like.shape and not is_free) or (is_float and like.dtype == jnp.uint8):
            raise errors.InputError(
                f"The model takes a batch like the data's, which would be {like.dtype} "
                f"{like.shape}, and not {x.dtype} {x.shape}."
            )
        batch["x"] = x if is_float else x.astype(like.dtype)
        inputs = self._preprocess(batch | {key: jnp.asarray(v) for key, v in further.items()})
        with jax.default_matmul_precision("highest"):  # as in training
            outputs = self.model(inputs["x"], **{key: inputs[key] for key in further})
        return self._postprocess(outputs) if self._postprocess else outputs

    def _by_name(self, frame: Any) -> np.ndarray:
        """A DataFrame's columns in the features' order, unless they have mere numbers for names."""
        if self._features and any(isinstance(name, str) for name in frame.columns):
            frame = frame.rename(columns=lambda name: cells.tidy(str(name)).lower())
            if absent := [name for name in self._features if name not in frame]:
                raise errors.InputError(
                    f"The DataFrame lacks the feature {absent[0]!r}. Give raw rows to run.predict."
                )
            frame = frame[list(self._features)]
        x = frame.to_numpy()
        return frame.to_numpy(float, na_value=np.nan) if x.dtype == object else x

    def classify(self, x: Any, **further: Any) -> np.ndarray:
        """The class name of each example in `x` or, for text, each position's next character."""
        if not self.class_names:
            raise errors.InputError("The data's labels have no class names: call the model itself.")
        if np.isnan(outputs := np.asarray(self(x, **further))).any():
            raise errors.InputError("The model gives NaN for some examples, which is no class.")
        has_one = outputs.ndim == 1 or outputs.shape[-1] == 1
        known = outputs[..., : len(self.class_names)]
        places = (outputs > 0).reshape(len(outputs)) if has_one else known.argmax(axis=-1)
        return np.array(self.class_names, object)[places.astype(int)]


class Bound(nnx.Module):
    """A model that only its `apply` can call, with its weights."""

    def __init__(
        self, apply: modes.Apply, params: Any, stats: Any, source: Any, input_names: frozenset[str]
    ) -> None:
        self._apply, self.params, self.stats = apply, nnx.data(params), nnx.data(stats)
        self.source = source  # if it is another library's
        self.input_names = input_names

    def __call__(self, x: jax.Array, **further: Any) -> Any:
        batch = {"x": x, **further}
        return self._apply(self.params, self.stats, batch, jax.random.key(0), False).outputs
