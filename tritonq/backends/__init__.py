"""The back ends, side by side, and the one place that chooses among them."""

from tritonq.backends.choice import BACKENDS, requested, select, uninterpreted, use_backend
from tritonq.backends.protocol import Backend, Call, DecoderCall

__all__ = ["BACKENDS", "Backend", "Call", "DecoderCall", "requested", "select", "uninterpreted", "use_backend"]
