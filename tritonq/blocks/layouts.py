"""Records that say what a known forward does with its modules. Each file in `families/` fills some of them in."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from tritonq.core.decoder import Router
from tritonq.introspect import fingerprints

Arguments = dict[str, Any]  # the arguments of a forward by name, without its input
Reader = TypeVar("Reader", bound=Callable[[Any], Any])


def call_mixer(module: nn.Module, x: Tensor, arguments: Arguments) -> Tensor:
    return module(hidden_states=x, **arguments)[0]


def call_mlp(module: nn.Module, x: Tensor, arguments: Arguments) -> Tensor:
    return module(x)


def without(arguments: Arguments, *names: str) -> Arguments:
    return {name: value for name, value in arguments.items() if name not in names}


class Branch(NamedTuple):
    """`x + scale * dropout(after(module(before(x))))`"""

    module: nn.Module
    before: nn.Module | None = None
    after: nn.Module | None = None
    dropout: nn.Module | None = None
    # How the block calls the module, if not as `call_mixer` or `call_mlp` does. It is used when the module is unfused.
    call: Callable[[nn.Module, Tensor, Arguments], Tensor] | None = None
    layout: "SelfAttention | Mlp | None" = None  # if the block knows it, and not the module


class Block(NamedTuple):
    """A token mixer, which is usually attention, and then an MLP or a mixture of experts."""

    mixer: Branch
    mlp: Branch
    scale: float = 1.0
    returns_tuple: bool = False


class SelfAttention(NamedTuple):
    inputs: tuple[Any, ...]  # the layers that make the queries, the keys and the values; or one for all
    output: nn.Module | None
    size: int  # of a head
    dropout: float  # on the weights, in training
    options: Callable[[nn.Module], Arguments]  # gives the module's keywords for the attention function
    has_rotary: bool = True
    norms: tuple[nn.Module, ...] = ()  # of the queries and of the keys
    norms_each_head: bool = True  # if false, the norms span all heads together
    queries: int = 0  # if there is one input layer, how many of its outputs are queries
    query_scale: Callable[[Any, Tensor], Tensor] | None = None  # from the module and the position ids: [batch, tokens]
    after: nn.Module | None = None  # a dropout on the output
    is_decoder: bool = True
    is_cross: bool = False  # the keys and values are made from the argument `key_value_states`

    def split(self, sizes: list[int]) -> list[int]:
        """The sizes of the queries, keys and values, given the output sizes of the input layers."""
        return sizes if len(sizes) > 1 else [self.queries, *[(sizes[0] - self.queries) // 2] * 2]


def usual_attention(module: Any, **changes: Any) -> SelfAttention:
    """The layout of Llama's attention, with the fields in `changes` replaced."""
    inputs = changes.pop("inputs", None) or (module.q_proj, module.k_proj, module.v_proj)
    return SelfAttention(inputs, module.o_proj, module.head_dim, module.attention_dropout, scaling)._replace(**changes)


def scaling(module: nn.Module) -> Arguments:
    return {"scaling": module.scaling}


def module_window(module: nn.Module) -> Arguments:
    return {"scaling": module.scaling, "sliding_window": module.sliding_window}


def config_window(module: nn.Module) -> Arguments:
    return {"scaling": module.scaling, "sliding_window": getattr(module.config, "sliding_window", None)}


class Mlp(NamedTuple):
    """`down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` if it is not gated."""

    inputs: tuple[nn.Module, ...]  # gate and up; or one layer
    activation: nn.Module
    down: nn.Module
    is_gated: bool = True
    dropout: nn.Module | None = None


class Mixture(NamedTuple):
    router: nn.Module  # its layout is a `Router`
    experts: Any
    shared: nn.Module | None = None  # an MLP that every token goes through
    shared_gate: nn.Linear | None = None  # a linear layer with one output, whose sigmoid weighs that MLP
    weighs_input: bool = False
    is_random: bool = False


#: For each known forward (a body), by name: the type of its record, and the function that reads one from a module.
LAYOUTS: dict[str, tuple[type, Callable[[nn.Module], Any]]] = {}
#: For each known block that no record describes, by name: `plan(block, planner)`, which returns its fused forward.
PLANS: dict[str, Callable[..., Any]] = {}
#: For each known forward of a model that hands all its blocks the same arguments, by name: the list that holds them.
LOOPS: dict[str, str] = {}
#: The classes that should have one of those bodies.
EXPECTED: set[str] = set()


def known(classes: str, releases: dict[str, str]) -> str:
    """Register the forward which `classes` share, and return its name, which is that of the first.

    `releases` maps each fingerprint of that forward to the releases of its library that have it.
    """
    fingerprints.add(name := classes.split()[0], releases)
    EXPECTED.update(classes.split())
    return name


def layout(kind: type, classes: str, releases: dict[str, str]) -> Callable[[Reader], Reader]:
    """Register a `known` forward, and the function that reads its layout."""
    assert kind in (Block, SelfAttention, Mlp, Mixture, Router)

    def register(reader: Reader) -> Reader:
        LAYOUTS[known(classes, releases)] = (kind, reader)
        return reader

    return register


def plans(classes: str, releases: dict[str, str]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a `known` forward, and the function that plans its fused one."""
    return lambda plan: PLANS.setdefault(known(classes, releases), plan)


def loops_over(blocks: str, classes: str, releases: dict[str, str]) -> None:
    LOOPS[known(classes, releases)] = blocks


def kind_of(module: nn.Module) -> type | None:
    return LAYOUTS.get(fingerprints.name_of(module), (None,))[0]


def layout_of(module: nn.Module) -> Any:
    return LAYOUTS[fingerprints.name_of(module)][1](module)
