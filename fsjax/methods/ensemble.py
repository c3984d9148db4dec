"""Several models of one method, trained together under `vmap`, with the mean of their scores."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from fsjax.batches import Batch
from fsjax.hyperparameters import static
from fsjax.kernels import precision
from fsjax.methods.base import Explained, Method, Report, Variables

# The pipeline adds these collections to a model, and all members share them.
SHARED_COLLECTIONS = ("exemplars", "holdout", "reranker", "vouched", "labelled_rows")


class Ensemble(Method):
    """The members differ in their initial weights and in the keys of their losses.

    They take the same batches, and stop together. Their variables are stacked on the first axis,
    except in "memory", where the first axis stays that of the references and they use the last.

    Attributes:
        member: The method of each model. The first has the single model's initial weights.
        ensemble_size: The number of models.
    """

    dtype: str = static("float32", choices=precision.DTYPES)  # That of `member`.
    member: Method = Method()
    ensemble_size: int = static(1, minimum=1)

    def __getattribute__(self, name: str) -> Any:
        is_delegated = name.isupper() or name in _DELEGATED
        return getattr(self.member, name) if is_delegated else object.__getattribute__(self, name)

    def init(self, key: PRNGKeyArray, training_set: Batch, pretrained: Variables) -> Variables:
        stacked = jax.vmap(lambda key: self.member.init(key, training_set, pretrained))(
            self._split_key(key)
        )
        return _move_memory_axis(stacked, 0, -1)

    def loss(
        self, variables: Variables, batch: Batch, key: PRNGKeyArray, epoch: Int[Array, ""]
    ) -> tuple[Float[Array, ""], Report]:
        """Returns the members' mean loss, with the gradient of their sum."""
        losses, report = self._map_members(
            lambda member, key: self.member.loss(member, batch, key, epoch),
            variables,
            self._split_key(key),
        )
        loss = losses.sum() - jax.lax.stop_gradient(losses.sum() - losses.mean())
        updates = _move_memory_axis(report.updates, 0, -1)
        return loss, Report(report.spread.mean(), updates, jax.tree.map(jnp.mean, report.metrics))

    def finish(self, variables: Variables, training_set: Batch) -> Variables:
        stacked = self._map_members(lambda x: self.member.finish(x, training_set), variables)
        return _move_memory_axis(stacked, 0, -1)

    def score(self, model: Variables, x: Shaped[Array, "batch *example"]) -> Float[Array, " batch"]:
        return self._map_members(lambda member: self.member.score(member, x), model).mean(0)

    def explain(self, model: Variables, x: Shaped[Array, "batch *example"]) -> Explained:
        scores, attributions = self._map_members(lambda m: self.member.explain(m, x), model)
        return scores.mean(0), attributions.mean(0)

    def after_warm_up(self, variables: Variables, training_set: Batch) -> Variables:
        stacked = self._map_members(lambda x: self.member.after_warm_up(x, training_set), variables)
        return _move_memory_axis(stacked, 0, -1)

    def add_references(self, model: Variables, x: Shaped[Array, "n *example"]) -> Variables:
        memory = self._map_members(lambda member: self.member.add_references(member, x), model)
        return _move_memory_axis({"memory": memory}, 0, -1)["memory"]

    def adapt(self, example_shape: tuple[int, ...], feature_size: int) -> "Ensemble":
        return self.replace(member=self.member.adapt(example_shape, feature_size))

    def count_positions(self, example_shape: tuple[int, ...]) -> int:
        return self.ensemble_size * self.member.count_positions(example_shape)

    def merge_frozen_layers(self, model: Variables) -> Variables:
        member: Any = self.member
        return _move_memory_axis(self._map_members(member.merge_frozen_layers, model), 0, -1)

    def _split_key(self, key: PRNGKeyArray) -> Shaped[PRNGKeyArray, " members"]:
        others = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(1, self.ensemble_size))
        return jnp.concatenate([key[None], others])

    def _map_members(self, function: Callable[..., Any], variables: Variables, *mapped: Any) -> Any:
        """Stacks `function(a member's variables, *its entries of mapped)` over the members."""
        shared = {name: variables[name] for name in SHARED_COLLECTIONS if name in variables}
        own = {name: x for name, x in variables.items() if name not in shared}
        return jax.vmap(
            lambda member, *rest: function(member | shared, *rest), axis_size=self.ensemble_size
        )(_move_memory_axis(own, -1, 0), *mapped)


# The member's hooks that do not involve variables. Its class settings are delegated too.
_DELEGATED = ("check", "load_pretrained", "build_optimizer", "warm_up_epochs")


def build_ensemble(method: Method, ensemble_size: int) -> Method:
    """Returns `method` itself for a size of 1."""
    return method if ensemble_size == 1 else Ensemble(method.dtype, method, ensemble_size)


def get_member(method: Method) -> Method:
    """Returns an ensemble's method, or any other method as it is."""
    return method.member if isinstance(method, Ensemble) else method


def _move_memory_axis(variables: Variables, source: int, destination: int) -> Variables:
    if "memory" not in variables:
        return variables
    moved = jax.tree.map(lambda x: jnp.moveaxis(x, source, destination), variables["memory"])
    return variables | {"memory": moved}
