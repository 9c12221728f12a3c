"""The model that gin configures, called the way the original calls it."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from meshrun.errors import UsageError
from meshrun.graph.computation import Tensors, shape_of
from meshrun.job.spec import ModelSpec
from meshrun.layout.mesh import ONE_DEVICE, MeshLayout
from meshrun.layout.tensors import Dims, TensorSpec, feature_lengths
from meshrun.libraries import compat
from meshrun.libraries.compat import mtf, mtf_utils, tf, transformer

FEATURES = frozenset(mtf_utils._MODEL_FEATURES)


@dataclasses.dataclass(frozen=True)
class Model(ModelSpec):
    mesh: MeshLayout = ONE_DEVICE  # Experts size their groups by it.
    recompute: bool = False
    label_smoothing: float | None = None  # These two take the place of gin's.
    z_loss: float | None = None

    @classmethod
    def of(cls, spec: ModelSpec, mesh: MeshLayout = ONE_DEVICE) -> "Model":
        return cls(**vars(spec), mesh=mesh)

    @property
    def variable_dtype(self) -> Any:
        names = (self.precision.stored, self.precision.weights, self.precision.activations)
        return mtf.VariableDType(*map(tf.as_dtype, names))

    def build(self) -> Any:
        network = mtf_utils.build_model(
            self.model_type,
            self.input_vocab_size,
            self.output_vocab_size,
            layout_rules=mtf.LayoutRules(self.mesh.rules),
            mesh_shape=shape_of(self.mesh.axes),
        )
        if self.recompute:
            compat.recompute_layers(network)
        for name in ("label_smoothing", "z_loss"):
            if getattr(self, name) is not None:
                setattr(decoder_of(network), name, getattr(self, name))
        return network

    def check_features(self, names: Iterable[str]) -> None:
        has = {"inputs", "targets"} & set(names)
        needs = {"targets"} if self.model_type == "lm" else {"inputs", "targets"}
        if has != needs:
            raise UsageError(
                f"model_type '{self.model_type}' trains on {' and '.join(sorted(needs))}, but the "
                f"data has {' and '.join(sorted(has)) or 'neither'}. 'lm' is for targets alone; "
                "the other types are for inputs and targets."
            )

    def as_one_sequence(self, features: Tensors) -> Tensors:
        """Joins an example's inputs and targets, if the model is a language model."""
        if self.is_language_model and "inputs" in features:
            return dict(mtf_utils._dynamic_text2self(features))
        return features

    def logits_and_loss(
        self, features: Tensors, mode: str, microbatches: int = 1, loss_fn: Any = None
    ) -> tuple[Any, Any]:
        """Runs the model with teacher forcing, on features from `as_one_sequence`.

        `loss_fn` takes the loss function that gin has bound, if any, and returns the one to use.
        """
        network = self.build()
        if loss_fn:
            decoder_of(network)._loss_fn = loss_fn(decoder_of(network)._loss_fn)
        logits, loss = self._call(
            network, features, compute_loss=True, mode=mode, num_microbatches=microbatches
        )
        return logits, mtf.to_float(loss)

    def logits(self, features: Tensors) -> Any:
        """Does the same without dropout, and without a loss."""
        return self._call(self.build(), features, compute_loss=False, mode="eval")[0]

    def _call(self, network: Any, features: Tensors, **options: Any) -> Any:
        targets, segments = features["targets"], features.get("targets_segmentation")
        if self.is_language_model:
            inputs = transformer.autoregressive_inputs(targets, sequence_id=segments)
        else:
            inputs = features["inputs"]
        if isinstance(network, transformer.Unitransformer):
            packing = {"sequence_id": segments, "position": features.get("targets_position")}
        else:
            packing = {
                "encoder_sequence_id": features.get("inputs_segmentation"),
                "encoder_position": features.get("inputs_position"),
                "decoder_sequence_id": segments,
                "decoder_subsequence_id": features.get("targets_subsegmentation"),
                "decoder_position": features.get("targets_position"),
            }
        return network.call_simple(
            inputs=inputs, targets=targets, variable_dtype=self.variable_dtype, **options, **packing
        )


def loss_weights(decoder: Any, context: Any, targets: Any) -> Any:
    """Returns what each token's loss counts for in Mesh-TF's, in float32."""
    weights = mtf.to_float(mtf.greater(targets, 0))
    if decoder.loss_on_targets_only:
        weights *= mtf.to_float(mtf.logical_not(transformer.delimited_lm_inputs_mask(targets)))
    return weights / decoder.loss_denominator(targets, context.num_microbatches)


def decoder_of(network: Any) -> Any:
    """Returns the Unitransformer that makes the logits and the loss."""
    for part in ("student", "decoder"):
        network = getattr(network, part, network)
    return network


def feature_specs(
    names: Iterable[str], batch_dims: Dims, lengths: Mapping[str, int]
) -> dict[str, TensorSpec]:
    return {
        name: TensorSpec((*batch_dims, ("length", length)), "int32")
        for name, length in feature_lengths(sorted(names), lengths).items()
    }
