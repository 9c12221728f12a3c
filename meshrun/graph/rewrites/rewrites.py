"""Has Mesh-TF build faster forms of attention, the loss, norms and GELU into a graph."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from meshrun.graph.computation import Tensors
from meshrun.graph.model import loss_weights
from meshrun.graph.rewrites.attention import AttentionRewriter
from meshrun.graph.rewrites.kernel_call import KernelCall, like
from meshrun.graph.training.distillation import DistillationLoss
from meshrun.layout import Forms, TensorSpec
from meshrun.libraries import compat
from meshrun.libraries.compat import mtf, tf, transformer

_OWN_LOSS = transformer.Unitransformer._compute_loss
_OWN_DENSE_PRODUCT = mtf.layers.dense_product


@contextlib.contextmanager
def faster_forms(graph: Any, forms: Forms, loss_alone_reads_logits: bool) -> Iterator[None]:
    """Swaps in the faster forms. Afterwards, `graph.why_plain` has each layer left unfused."""
    if not forms.rewrites:
        yield
        return
    unused_logits: list[Any] = []

    def compute_loss(model: Any, context: Any, logits: Any, *rest: Any) -> Any:
        sliced = _loss(forms, model, context, logits, *rest) if loss_alone_reads_logits else None
        if sliced is None:
            return _OWN_LOSS(model, context, logits, *rest)
        unused_logits.extend(sliced[1])
        return sliced[0]

    with (
        faster_attention(graph, forms, for_training=True),
        compat.arithmetic_replaced(compute_loss, _call_sublayers, _dense_product),
    ):
        yield
    for logits in unused_logits:
        graph.operations.remove(logits.operation)


@contextlib.contextmanager
def faster_attention(graph: Any, forms: Forms, for_training: bool = False) -> Iterator[None]:
    """Swaps in attention's faster form alone."""
    rewriter = AttentionRewriter(forms.fused_attention, for_training)
    with compat.attention_replaced(rewriter) if forms.rewrites else contextlib.nullcontext():
        yield
    graph.why_plain = rewriter.why_plain


class SoftmaxLoss(KernelCall):
    def __init__(self, operands: Tensors, options: dict[str, Any], vocabulary: Any) -> None:
        hidden = operands["hidden"]
        results = {"loss": (mtf.Shape([]), tf.float32)}
        results |= {name: like(operands[name]) for name in ("hidden", "table")}
        self.table_gradient_flops = 2 * hidden.size * vocabulary.size
        taught = operands["teacher_hidden"].size if "teacher_hidden" in operands else 0
        flops = 3 * self.table_gradient_flops + 2 * taught * vocabulary.size
        super().__init__("softmax_loss", operands, results, options, flops)
        self._logits_shape = operands["targets"].shape + vocabulary

    @property
    def logits(self) -> TensorSpec:
        dims = tuple((dim.name, dim.size) for dim in self._logits_shape.dims)
        return TensorSpec(dims, self.operands["hidden"].dtype.name)

    def gradient(self, grad_ys: list[Any]) -> list[Any]:
        found = self.results
        return [
            found[name] * mtf.cast(grad_ys[0], found[name].dtype) if name in found else None
            for name in self.operands
        ]


def _loss(
    forms: Forms, model: Any, context: Any, logits: Any, targets: Any, vocabulary: Any
) -> tuple[Any, list[Any]] | None:
    """Returns the sliced loss, with the logits that it does without.

    Returns None unless the loss is Mesh-TF's own or a student's, of plain matrix products.
    """
    lesson = model._loss_fn if isinstance(model._loss_fn, DistillationLoss) else None
    replaced = [logits, *([lesson.taught] if lesson else [])]
    if (
        (lesson.students_own if lesson else model._loss_fn)
        or targets.shape.dimension_names != ["outer_batch", "batch", "length"]
        or targets.shape.dims[0].size != 1
        or not all(_is_one_product(one, targets) for one in replaced)
    ):
        return None
    hidden, table = logits.operation.inputs
    weights = loss_weights(model, context, targets)
    operands = {"hidden": hidden, "table": table, "targets": targets, "weights": weights}
    options: dict[str, Any] = {
        "vocabulary_first": table.shape.dims[0] == vocabulary,
        "label_smoothing": float(model.label_smoothing),
        "z_loss": float(model.z_loss),
        "skips_padding": forms.skips_padded_logits,
    }
    if lesson:
        operands["teacher_hidden"], operands["teacher_table"] = lesson.taught.operation.inputs
        options["teacher"] = {
            "vocabulary_first": operands["teacher_table"].shape.dims[0].name == vocabulary.name,
            "temperature": lesson.temperature,
            "true_target_share": lesson.true_target_share,
        }
    loss = SoftmaxLoss(operands, options, vocabulary).results["loss"]
    return mtf.cast(loss, context.activation_dtype), replaced  # Layers may add losses of that type.


def _is_one_product(logits: Any, targets: Any) -> bool:
    """Whether the logits are each token's state times one table."""
    product = logits.operation
    if not (isinstance(product, mtf.EinsumOperation) and len(product.inputs) == 2):
        return False
    hidden, table = product.inputs
    *rows, width = hidden.shape.dims
    return rows == targets.shape.dims and set(table.shape.dims) == {width, logits.shape.dims[-1]}


class Elementwise(KernelCall):
    """A kernel whose result is shaped like x, and whose gradient needs only its operands."""

    def __init__(self, function: str, operands: Tensors, **options: Any) -> None:
        super().__init__(function, operands, {"out": like(operands["x"])}, options)

    def gradient(self, grad_ys: list[Any]) -> list[Any]:
        operands, d_out = self.operands, mtf.transpose(grad_ys[0], self.outputs[0].shape)
        results = {name: like(tensor) for name, tensor in operands.items()}
        name = f"{self.function}_gradients"
        return list(KernelCall(name, operands | {"d_out": d_out}, results, self.options).outputs)


def _call_sublayers(stack: Any, sublayers: list[Any], x: Any, context: Any) -> Any:
    """Calls the sublayers, then replaces each RMS norm's ops. gin holds the norm by reference."""
    for sublayer in sublayers:
        y, operations = x.graph.capture_operations(functools.partial(sublayer, x, stack, context))
        is_norm = (
            getattr(sublayer, "__module__", "") == transformer.__name__
            and getattr(sublayer, "__name__", "").endswith("rms_norm")
            and y.operation.inputs[1].shape.dims == x.shape.dims[-1:]
        )
        if is_norm:
            (epsilon,) = [op._scalar for op in operations if isinstance(op, mtf.ScalarAddOperation)]
            operands = {"x": x, "scale": y.operation.inputs[1]}
            _drop_arithmetic(operations)
            y = Elementwise("rms_norm", operands, epsilon=float(epsilon)).outputs[0]
        x = y
    return x


def _dense_product(x: Any, *arguments: Any, **named: Any) -> Any:
    if named.get("activation_functions") != ["gelu", "linear"]:
        return _OWN_DENSE_PRODUCT(x, *arguments, **named)
    product = _OWN_DENSE_PRODUCT(x, *arguments, **named | {"activation_functions": ["linear"] * 2})
    _drop_arithmetic([product.operation])
    operands = dict(zip(("x", "gate"), product.operation.inputs, strict=True))
    return Elementwise("gated_gelu", operands).outputs[0]


def _drop_arithmetic(operations: list[Any]) -> None:
    """Removes these newest ops from the graph, except for the variables."""
    operations[0].graph.operations[-len(operations) :] = [
        op for op in operations if isinstance(op, mtf.Variable | mtf.ReadVariable)
    ]
