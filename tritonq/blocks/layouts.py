"""Records that say what a known forward does with its modules. Each file in `families/` fills some of them in."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from tritonq.core.decoder import Router
from tritonq.introspect import fingerprints

Arguments = dict[str, Any]  # of a forward, by name, without its input
Reader = TypeVar("Reader", bound=Callable[[Any], Any])


def call_mixer(module: Any, x: Tensor, arguments: Arguments) -> Tensor:
    return module(hidden_states=x, **arguments)[0]


def call_mlp(module: Any, x: Tensor, arguments: Arguments) -> Tensor:
    return module(x)


def without(arguments: Arguments, *names: str) -> Arguments:
    return {name: value for name, value in arguments.items() if name not in names}


class Branch(NamedTuple):
    """`x + scale * dropout(after(module(before(x))))`"""

    module: Any
    before: Any = None
    after: Any = None
    dropout: Any = None
    # How the block calls the module, if not as `call_mixer` or `call_mlp` does. It serves where that cannot be fused.
    call: Callable[[Any, Tensor, Arguments], Tensor] | None = None


class Block(NamedTuple):
    """A token mixer, which is mostly attention, and then an MLP or a mixture of experts."""

    mixer: Branch
    mlp: Branch
    scale: float = 1.0
    returns_tuple: bool = False


class SelfAttention(NamedTuple):
    inputs: tuple[Any, ...]  # the layers that make the queries, the keys and the values; or one for all
    output: Any
    size: int  # of a head
    dropout: float  # on the weights, in training
    options: Callable[[Any], Arguments]  # from the module, for the attention function
    has_rotary: bool = True
    norms: tuple[Any, ...] = ()  # of the queries and of the keys
    norms_each_head: bool = True  # and not all heads together
    queries: int = 0  # the outputs that are queries, if one layer makes all
    query_scale: Callable[[Any, Tensor], Tensor] | None = None  # from the module and the position ids: [batch, tokens]
    after: Any = None  # a dropout on the output
    is_decoder: bool = True

    def split(self, sizes: list[int]) -> list[int]:
        """The outputs that are queries, keys and values, from those of its layers."""
        return sizes if len(sizes) > 1 else [self.queries, *[(sizes[0] - self.queries) // 2] * 2]


def usual_attention(module: Any, **changes: Any) -> SelfAttention:
    """Llama's, with some changes."""
    inputs = changes.pop("inputs", None) or (module.q_proj, module.k_proj, module.v_proj)
    return SelfAttention(inputs, module.o_proj, module.head_dim, module.attention_dropout, scaling)._replace(**changes)


def scaling(module: Any) -> Arguments:
    return {"scaling": module.scaling}


def own_window(module: Any) -> Arguments:
    return {"scaling": module.scaling, "sliding_window": module.sliding_window}


def config_window(module: Any) -> Arguments:
    return {"scaling": module.scaling, "sliding_window": getattr(module.config, "sliding_window", None)}


class Mlp(NamedTuple):
    """`down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` if it is not gated."""

    inputs: tuple[Any, ...]  # gate and up; or one layer
    activation: Any
    down: Any
    is_gated: bool = True
    dropout: Any = None


class Mixture(NamedTuple):
    router: Any  # its layout is a `Router`
    experts: Any
    shared: Any = None  # an MLP that every token takes
    shared_gate: Any = None  # a linear layer with one output, whose sigmoid weighs that MLP
    weighs_input: bool = False
    is_random: bool = False


#: By the name of a body: its kind of record, and the function that fills one in from a module.
LAYOUTS: dict[str, tuple[type, Callable[[Any], Any]]] = {}
#: The classes of transformers that should have one of those bodies.
EXPECTED: set[str] = set()


def layout(kind: type, classes: str, releases: dict[str, str]) -> Callable[[Reader], Reader]:
    """Decorate the function that describes a body, which `classes` have. `releases` are by fingerprint."""
    assert kind in (Block, SelfAttention, Mlp, Mixture, Router)

    def register(reader: Reader) -> Reader:
        fingerprints.add(name := classes.split()[0], releases)
        LAYOUTS[name] = (kind, reader)
        EXPECTED.update(classes.split())
        return reader

    return register


def kind_of(module: nn.Module) -> type | None:
    return LAYOUTS.get(fingerprints.name_of(module), (None,))[0]


def layout_of(module: nn.Module) -> Any:
    return LAYOUTS[fingerprints.name_of(module)][1](module)
