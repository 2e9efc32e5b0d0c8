"""Traces short convolutions and scans as CausalConvWithState and LinearAttention.

transformers implements each as a function with the same name in all models. Neither kernel takes a mask, so a
convolution runs with the real tokens moved to the front, and in a scan a padded token leaves the state unchanged.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from onnxweld.errors import OnnxweldError
from onnxweld.sources.export.cache import UNSUPPORTED_STATE_MESSAGE, get_source_modules

_L2_EPSILON = 1e-6


@contextmanager
def patch_recurrent_functions(model: torch.nn.Module, token_mask: Tensor) -> Iterator[None]:
    """Replace the recurrent functions of `model` with kernel nodes. `token_mask` marks the real new tokens."""
    kernels = _Kernels(token_mask)
    functions: dict[str, object] = {
        "causal_conv1d_forward": kernels.emit_convolution,
        "torch_chunk_gated_delta_rule": kernels.emit_gated_delta_rule,
        "mamba2_scan_forward": kernels.emit_mamba2_scan,
    }
    with ExitStack() as stack:
        for module in get_source_modules(model):
            for name in functions.keys() & vars(module).keys():
                stack.enter_context(mock.patch.object(module, name, functions[name]))
        # Layers split off the tokens whose states they must save. There are none, and a trace would fix the length.
        stack.enter_context(mock.patch.object(torch, "tensor_split", lambda x, *_, **__: (x, None)))
        yield


class _KernelNode(torch.autograd.Function):  # type: ignore[misc]
    """One ONNX node. The first `count` tensors are templates for its outputs, since a trace needs only shapes."""

    @staticmethod
    def forward(context: Any, name: str, attributes: dict[str, Any], count: int, *tensors: Tensor) -> Any:
        return tuple(template.clone() for template in tensors[:count])

    @staticmethod
    def symbolic(graph: Any, name: str, attributes: dict[str, Any], count: int, *tensors: Any) -> Any:
        results = graph.op(name, *tensors[count:], outputs=count, **attributes)
        for result, template in zip(results if count > 1 else [results], tensors, strict=False):
            result.setType(template.type())
        return results


def _emit_node(name: str, output_templates: list[Tensor], *operands: Tensor, **attributes: Any) -> tuple[Tensor, ...]:
    results: tuple[Tensor, ...] = _KernelNode.apply(
        name, attributes, len(output_templates), *output_templates, *operands
    )
    return results


def _gather_tokens(states: Tensor, indices: Tensor) -> Tensor:
    """Gather the tokens at `indices` from each row of `states`."""
    return torch.nn.functional.embedding(
        indices + torch.arange(states.shape[0])[:, None] * states.shape[1], states.flatten(0, 1)
    )


class _Kernels:
    """Traceable replacements for transformers' recurrent functions, for one token mask."""

    def __init__(self, token_mask: Tensor) -> None:
        token_mask, running_counts = token_mask.ne(0).long(), token_mask.ne(0).long().cumsum(1)
        positions = torch.ones_like(token_mask).cumsum(1) - 1
        self.token_mask, self.lengths = token_mask[..., None].float(), running_counts[:, -1:]
        self.packed_indices = token_mask * (running_counts - 1) + (1 - token_mask) * (
            self.lengths + positions - running_counts
        )
        self.source_indices = torch.zeros_like(token_mask).scatter(1, self.packed_indices, positions)

    def emit_convolution(
        self, conv: Any, x: Tensor, cache: Any, layer: int, activation: str | None = None, state_idx: int = 0, **_: Any
    ) -> Tensor:
        if state_idx or activation not in (None, "silu", "swish"):
            raise OnnxweldError(UNSUPPORTED_STATE_MESSAGE)
        states = cache.layers[layer].conv_states
        past, x = states[0].transpose(1, 2), _gather_tokens(x.transpose(1, 2), self.source_indices)
        bias = torch.zeros(conv.out_channels) if conv.bias is None else conv.bias
        attributes = {"activation_s": "silu" if activation else "none", "channels_last_i": 1}
        y, _state = _emit_node(
            "com.microsoft::CausalConvWithState", [x, past], x, conv.weight, bias, past, **attributes
        )
        state_indices = self.lengths + torch.arange(conv.kernel_size[0] - 1)
        states[0] = _gather_tokens(torch.cat([past, x], 1), state_indices).transpose(1, 2)
        return _gather_tokens(y, self.packed_indices).transpose(1, 2)

    def emit_gated_delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor, **options: Any
    ) -> tuple[Tensor, ...]:
        if options.get("use_qk_l2norm_in_kernel"):
            query, key = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + _L2_EPSILON) for x in (query, key))
        scale = int(key.shape[-1]) ** -0.5
        return self._emit_scan(
            "gated_delta", scale, query, key, value, initial_state, g * self.token_mask, beta * self.token_mask
        )

    def emit_mamba2_scan(
        self, module: Any, x: Tensor, keys: Tensor, queries: Tensor, steps: Tensor, cache: Any, **_: Any
    ) -> Tensor:
        steps = torch.nn.functional.softplus(steps + module.dt_bias).clamp(*module.time_step_limit) * self.token_mask
        x = x.reshape(x.shape[0], x.shape[1], module.num_heads, module.head_dim)
        queries, keys = (
            y.reshape(y.shape[0], y.shape[1], module.n_groups, module.ssm_state_size) for y in (queries, keys)
        )
        states, decay = cache.layers[module.layer_idx].recurrent_states, steps * -module.A_log.exp()
        y, states[0] = self._emit_scan("gated", 1.0, queries, keys, x * steps[..., None], states[0], decay)
        return (y + x * module.D[:, None]).flatten(2)

    def _emit_scan(
        self, rule: str, scale: float, query: Tensor, key: Tensor, value: Tensor, state: Tensor, *gates: Tensor
    ) -> tuple[Tensor, ...]:
        """Emit LinearAttention. `query`, `key` and `value` are [batch, tokens, heads, size]."""
        heads = {"q_num_heads_i": int(query.shape[2]), "kv_num_heads_i": int(value.shape[2])}
        flattened = [x.flatten(2) for x in (query, key, value)]
        y, state = _emit_node(
            "com.microsoft::LinearAttention",
            [flattened[2], state],
            *flattened,
            state,
            *gates,
            update_rule_s=rule,
            scale_f=scale,
            **heads,
        )
        return y.reshape(value.shape), state
