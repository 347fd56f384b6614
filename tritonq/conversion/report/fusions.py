"""Put into words what each block fuses, and why the others do not."""

from collections.abc import Iterator, Mapping

from torch import nn

from tritonq.blocks import fusions_in
from tritonq.blocks.step import Step


def describe_fusions(model: nn.Module) -> tuple[list[str], list[str], dict[nn.Module, str]]:
    """A line for each fusion, one for each obstacle, and the kinds of fusion that each layer is in."""
    fusions, obstacles = [], []
    kinds: dict[nn.Module, str] = {}
    for path, block, steps, remarks, causes in fusions_in(model):
        where = path or type(block).__name__
        names = {id(module): name for name, module in block.named_modules()}
        for step in steps:
            parts = dict(_parts(step, names))
            fusions += [f"{where}: {line}" for line in parts.values() if line]
            kinds |= dict.fromkeys(step.members.layers, "+".join(parts))
        fusions += [f"{where}: {remark}" for remark in remarks]
        obstacles += [f"{where}: {names.get(id(module)) or type(module).__name__} {cause}" for module, cause in causes]
    return fusions, obstacles, kinds


def _parts(step: Step, names: Mapping[int, str]) -> Iterator[tuple[str, str]]:
    def short(module: object) -> str:
        path = names[id(module)]
        return path if path[-1].isdigit() or path[0].isdigit() or ".0." in path else path.rpartition(".")[2]

    members, spec = step.members, step.spec
    layers = ", ".join(map(short, members.layers))
    if len(members.layers) > 1:
        if step.as_one_layer() is not None:
            yield "shared", f"{layers} share a quantize and a matmul"
        else:
            yield "apart", f"{layers} each have a matmul, as their weights lie apart; `convert` joins them again"
    if members.norm is not None:
        modulation = ", with its modulation," if members.is_modulated else ""
        yield "norm", f"{short(members.norm)}{modulation} runs in the quantize of {layers}"
    if members.gate is not None:
        yield "gate", f"{spec.gate} times up runs in the quantize of {layers}"
    if members.batch_norm is not None:
        yield "batch_norm", f"{short(members.batch_norm)} runs in the epilogue of {layers}"
    if members.residual:
        yield "residual", f"the {'gated ' if members.is_modulated else ''}residual is added in the epilogue of {layers}"
    if members.activation is not None:
        yield "activation", f"{spec.activation} runs in the epilogue of {layers}"
    if spec.out_scale is not None or spec.x_scale is not None:
        yield "chain", "" if spec.out_scale is None else f"{layers} hands the next layer int8"
