"""The base class of layers with int8 weights: their buffers, and how those behave under casts, copies and loads."""

import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from tritonq import legacy
from tritonq.core.config import BLOCK, FLOAT_DTYPES, QuantParams, max_depth
from tritonq.core.errors import InputError, TritonqWarning
from tritonq.core.weight import QuantizedWeight
from tritonq.nn import plans
from tritonq.nn.adding import added
from tritonq.nn.replacement import OPTIONAL, Replacement
from tritonq.nn.scaling import Scaling, Stored, check_finite, checked_scale
from tritonq.nn.weight import FloatWeight
from tritonq.ops.checks import is_transformed

#: The widest input whose padded rows cannot overflow int32.
MAX_IN_FEATURES = max_depth() // BLOCK * BLOCK


class Int8Layer(Replacement):
    """Scales stay fp32 when the module is cast.

    Buffers:
        codes: int8: the weights, smoothed and rotated, with the inputs last and padded to a multiple of 64.
        weight_scale: fp32, one for each output.
        multiplier: fp32, the SmoothQuant factor on each input, times the sign that goes before the rotation; or None.
        input_scale: fp32 [1], the static scale of the smoothed and rotated input, or None for dynamic scales.
        rotation: int32 []: the Hadamard block size, or 0 for none.
        input_zero_point: int32 [1], or None. It goes with `input_scale`.
        weight_sum: int32, the sum of each output's codes, where the input can have a zero point.
        weight_zero_point: int32, one for each output, or None.
    """

    codes: Tensor
    weight_scale: Tensor
    multiplier: Tensor | None
    input_scale: Tensor | None
    rotation: Tensor
    input_zero_point: Tensor | None
    weight_sum: Tensor | None
    weight_zero_point: Tensor | None
    bias: Any
    _like: Tensor  # follows the model's float dtype, and stays on the device that runs the layer when it is offloaded
    _label: str
    _FIXED: tuple[str, ...] = ()  # the options that cannot change, because the codes depend on them
    takes_codes = False
    is_transposed = False  # the float weight is [in, out]
    owner: "Int8Layer | None" = None  # whose codes it shares
    is_read_directly = False
    _is_hf_initialized = True  # keeps transformers from initialising its weight
    # The host's copies of what the buffers say, which `forward` reads without waiting for the device.
    is_rotated: bool
    block = BLOCK  # of the rotation, if there is one
    _static_params: QuantParams | None = None  # if the input has a zero point
    input_key: tuple[object, ...] = ()  # the same for layers that quantize their input alike

    @torch.inference_mode(False)  # or the buffers could never be loaded into, nor saved for a backward pass
    def _store(self, weight: Tensor, bias: nn.Parameter | None, scaling: Scaling) -> None:
        """Check the arguments, then set the buffers. If `scaling` holds codes, `weight` only gives the dtype."""
        stored, label = scaling.stored, self._label
        device = weight.device if stored is None else stored.codes.device
        zero_point = None if stored is None or stored.zero_point is None else stored.zero_point.int().contiguous()
        zero_point = zero_point if zero_point is not None and (zero_point.is_meta or zero_point.any()) else None
        shifted = self.takes_codes or scaling.input_zero_point is not None
        most = max_depth(shifted, zero_point is not None) // BLOCK * BLOCK
        if 0 in self.weight_shape() or self._depth() > most:
            raise InputError(f"{label} needs an output and 1 to {most} inputs, for int32 to hold a sum")
        shapes = self._multiplier_shapes()
        shape = shapes[-1] if scaling.multiplier is not None and scaling.multiplier.dim() == 2 else shapes[0]
        multiplier = checked_scale(f"the multiplier of {label}", scaling.multiplier, shape, device, is_signed=True)
        multiplier = scaling._replace(multiplier=multiplier).signed(shape[-1], device)
        input_scale = checked_scale(f"the input scale of {label}", scaling.input_scale, (1,), device)
        self._set_rotation(scaling.block * scaling.rotate, shifted or zero_point is not None)
        if stored is None:
            check_finite(label, weight)
            codes, scale = self._quantized(weight, multiplier, scaling.input_mean)
        else:
            codes = self._laid_out(stored.codes).contiguous()
            scale = checked_scale(f"the weight scale of {label}", stored.scale, codes.shape[:-1], device)  # type: ignore[assignment]

        def integers(*values: int) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        self.register_buffer("codes", codes)
        self.register_buffer("weight_scale", scale)
        self.register_buffer("rotation", integers(scaling.block * scaling.rotate).squeeze().detach())
        self.register_buffer("_like", torch.zeros((), dtype=weight.dtype, device=device), persistent=False)
        input_zero_point = None if scaling.input_zero_point is None else integers(scaling.input_zero_point)
        sums = codes.sum(dim=-1, dtype=torch.int32) if shifted else None
        optional = multiplier, input_scale, input_zero_point, sums, zero_point
        self._set_optional(dict(zip(OPTIONAL, optional, strict=True)))
        self.register_parameter("bias", bias)
        self._read_buffers()

    def _set_rotation(self, block: int, has_zero_point: bool) -> None:
        """A `block` of 0 turns the rotation off."""
        if block not in (blocks := (0, BLOCK) if has_zero_point else (0, *self._blocks())):
            raise InputError(f"{self._label} cannot take a rotation of {block}; its blocks can be {blocks[1:]}")
        self.is_rotated, self.block = block > 0, block or BLOCK

    def _has_zero_point(self) -> bool:
        return self._buffers.get("weight_sum") is not None or self._buffers.get("weight_zero_point") is not None

    def _blocks(self) -> tuple[int, ...]:
        """The sizes that its rotation can have."""
        return (BLOCK,)

    def _set_optional(self, buffers: dict[str, Tensor | None]) -> None:
        """Set buffers. Those that are None go last, as torch.export miscounts the buffers that follow one."""
        merged = self._buffers | buffers
        self._buffers.clear()
        self._buffers.update(sorted(merged.items(), key=lambda item: item[1] is None))

    def _read_buffers(self) -> None:
        """Bring the host's copies up to date."""
        scales = (scale for scale in (self.multiplier, self.input_scale) if scale is not None and not scale.is_meta)
        digest = hashlib.blake2b(b"/".join(scale.cpu().numpy().tobytes() for scale in scales), digest_size=8)
        self.input_key = (digest.hexdigest(), self.is_rotated * self.block, self.codes.shape[-1])
        if self.input_scale is None or self.input_zero_point is None:
            self._static_params = None
        elif not (self.input_scale.is_meta or self.input_zero_point.is_meta):
            self._static_params = QuantParams(float(self.input_scale), int(self.input_zero_point))
        vars(self)["_stamp"] = plans.Stamp(self.watched())

    def watched(self) -> list[Tensor]:
        """The buffers to watch for edits, because other state is derived from them."""
        names = ("rotation", "multiplier", "input_scale", "input_zero_point")
        buffers = map(self._buffers.get, (*names, "codes") if self._has_zero_point() else names)
        return [buffer for buffer in buffers if type(buffer) is Tensor and not buffer.is_meta]

    def follow_edits(self) -> None:
        """Notice buffers that have been swapped or edited in place."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed():
            return
        stamp = vars(self).get("_stamp")
        if (watched := self.watched()) and (stamp is None or not stamp.matches(watched)):
            if self.weight_sum is not None and not (self.codes.is_meta or self.weight_sum.is_meta):
                self.weight_sum.data.copy_(self.codes.sum(dim=-1, dtype=torch.int32))
            if not self.rotation.is_meta:
                self._set_rotation(int(self.rotation), self._has_zero_point())
            self._read_buffers()

    def _scaling_of(self, stored: Stored) -> Scaling:
        if stored.codes.shape != (shape := self.weight_shape()):
            raise InputError(f"{self._label} takes a weight {list(shape)}, not {list(stored.codes.shape)}")
        return Scaling(rotate=False, stored=stored)

    @property
    def float_dtype(self) -> torch.dtype:
        """The dtype that the float layer had, or that the model has since been cast to."""
        return self._like.dtype

    @float_dtype.setter
    def float_dtype(self, dtype: torch.dtype) -> None:
        self._like = self._like.to(dtype)

    @property
    def is_smoothed(self) -> bool:
        """Whether the multiplier holds more than signs."""
        return self.multiplier is not None and (self.multiplier.is_meta or bool((self.multiplier.abs() != 1).any()))

    @property
    def compute_device(self) -> torch.device:
        """Where the layer runs, even while its codes are offloaded."""
        return self._like.device

    @property
    def label(self) -> str:
        """How errors and warnings name the layer."""
        return self._label

    def set_name(self, name: str) -> None:
        """Set the name that the layer's errors and warnings use."""
        self._label = f"layer {name!r}"

    def drop_multiplier(self) -> None:
        """Call this once the multiplier has been folded into the preceding module."""
        self._set_optional({"multiplier": None})
        self._read_buffers()

    def _get_bias(self) -> Tensor | None:
        """Faster than `self.bias`. In a replica that DataParallel has made, the bias is not a parameter."""
        return self._parameters["bias"] if "bias" in self._parameters else self.bias

    def quantized_weight(self) -> QuantizedWeight:
        buffers: Any = self._buffers  # attribute access goes through Module.__getattr__, a microsecond each
        optional = buffers["multiplier"], buffers["input_scale"], buffers["input_zero_point"]
        sums = buffers["weight_sum"], buffers["weight_zero_point"]
        return QuantizedWeight(buffers["codes"], buffers["weight_scale"], self._get_bias(), *optional, *sums)

    def _check_device(self, x: Tensor, codes: Tensor) -> None:
        if x.device != codes.device:
            raise InputError(f"{self._label} is on {codes.device}, but its input is on {x.device}")

    def _out_dtype(self, x: Tensor, codes: Any) -> torch.dtype:
        """Check the input's dtype and device, and return the output's dtype: the input's, or autocast's."""
        if not isinstance(x, Tensor) or x.dtype not in FLOAT_DTYPES:
            if isinstance(x, torch.fx.Proxy):
                raise InputError(f"torch.fx.symbolic_trace cannot trace {self._label}; use torch.export")
            found = x.dtype if isinstance(x, Tensor) else f"a {type(x).__name__}"
            raise InputError(f"{self._label} takes float32, float16 or bfloat16, but got {found}")
        self._check_device(x, codes)
        kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # which is the slowest to read
        return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype

    def _depth(self) -> int:
        """The number of products that are summed for one output."""
        return self.weight_shape()[-1]

    def _laid_out(self, weight: Tensor) -> Tensor:
        """A tensor of `weight_shape()` in the layout of the codes, padded with zeros."""
        raise NotImplementedError

    def _quantized(self, weight: Tensor, multiplier: Tensor | None, mean: Tensor | None) -> tuple[Tensor, Tensor]:
        raise InputError(f"{self._label} cannot take a float weight in this way")

    def weight_shape(self) -> tuple[int, ...]:
        """The shape of the float weight, with the outputs before the inputs."""
        raise NotImplementedError

    def _dequantize(self) -> Tensor:
        raise NotImplementedError

    def _multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """`F.linear(x, weight, bias)` in int8. Only a linear layer has it."""
        raise NotImplementedError

    def _stands_for(self, weight: Tensor) -> bool:
        """Whether the codes were quantized from this float weight."""
        return False

    @property
    def weight(self) -> FloatWeight:
        """A read-only stand-in with the float weight's shape, dtype and device."""
        return FloatWeight.of(self, self._like.expand(self.weight_shape()), self._dequantize, None)

    @torch.inference_mode(False)
    def float_parameter(self) -> nn.Parameter:
        return nn.Parameter(self._dequantize())

    def rescale(self, factor: float) -> None:
        """Multiply the weight by a positive number."""
        if self.weight_scale.is_meta:
            raise InputError(f"{self._label} is int8 and offloaded, so its weight cannot be written")
        with torch.inference_mode(self.weight_scale.is_inference()):
            self.weight_scale.mul_(factor)

    def buffers_after_adding(self, change: Tensor) -> dict[str, Tensor]:
        """The buffers that hold the weight, as they would be with `change` added to `self.weight`."""
        change = change.T if self.is_transposed else change
        new = added(self.quantized_weight(), *self._quantized(change, self.multiplier, None))
        buffers = {"codes": new.codes, "weight_scale": new.scale}
        optional = {"weight_sum": new.sums, "weight_zero_point": new.zero_point}
        return buffers | {name: buffer for name, buffer in optional.items() if buffer is not None}

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            if not (isinstance(value, FloatWeight) and value.layer is self and value.is_whole):  # as after `*=`
                self.register_parameter(name, value)
        elif name in self._FIXED and name in vars(self) and value != vars(self)[name]:
            raise InputError(f"{self._label} is int8, so its {name} cannot change; set it before `convert`")
        else:
            super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """A parent's `requires_grad_` does not call this, so the user means to train this very layer."""
        if requires_grad:
            message = f"{self._label} is int8, so its weight cannot be trained; pass it to convert(exclude=...)"
            warnings.warn(message, TritonqWarning, stacklevel=2)
        return super().requires_grad_(requires_grad)

    def __prepare_scriptable__(self) -> None:
        raise InputError(
            f"torch.jit.script cannot take {self._label}; use torch.export, torch.compile or torch.jit.trace"
        )

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name != "weight":
            super().register_parameter(name, param)
        elif not isinstance(param, Tensor) or not self._stands_for(param):  # `tie_weights` assigns the same one
            raise InputError(
                f"{self._label} is int8, so its weight cannot be replaced or tied; do that before `convert`"
            )

    def reset_parameters(self) -> None:
        raise InputError(f"{self._label} is int8, so its weight cannot be initialised again")

    def _options_repr(self) -> str:
        options = f"bias={self.bias is not None}, smoothed={self.is_smoothed}, rotate={self.is_rotated}"
        return options + ("" if self.input_scale is None else ", static=True")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casts of a parent arrive here. Codes and scales follow a move, but keep their dtype and their bits."""
        plans.forget(self)
        fixed = [buffer for name, buffer in self._buffers.items() if name != "_like"]

        def keep_dtype(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            undo = result.dtype != tensor.dtype and any(tensor is kept for kept in fixed)
            return tensor.to(result.device) if undo else result

        self.follow_edits()
        super()._apply(keep_dtype, recurse)
        vars(self)["_stamp"] = plans.Stamp(self.watched())  # or the next call would wait for the device to read them
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Codes mean nothing without the rotation and the multiplier that they were made with, so those come along."""
        entries = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        weights = [key for key in ("weight", "weight_packed", "weight_quant", "qweight") if key in entries]
        if "codes" not in entries and any(entries[key].numel() for key in weights):
            scales = [key for key in entries if "scale" in key or key in (*OPTIONAL, "rotation", "SCB")]
            if scales or (entries[weights[0]].is_floating_point() and entries[weights[0]].itemsize == 1):
                # Tools differ in whether such a weight is still to be multiplied by its scale.
                raise InputError(
                    f"{prefix}{weights[0]} is quantized by another tool: it is {entries[weights[0]].dtype}, with "
                    f"{', '.join(scales) or 'no scale'} beside it; dequantize it first"
                )
        rotation = state_dict.get(prefix + "rotation")
        if rotation is not None and not rotation.is_meta and rotation.numel() == 1:
            self._set_rotation(int(rotation), self._has_zero_point())
        if prefix + "codes" in state_dict:
            if prefix + "weight" in state_dict and not state_dict[prefix + "weight"].numel():
                del state_dict[prefix + "weight"]  # a checkpoint's placeholder, at which float loaders stop
            if rotation is not None and prefix + "multiplier" not in state_dict:
                self._set_optional({"multiplier": None})  # these codes are not smoothed
        elif prefix + "weight" in state_dict:
            self._quantize_entries(state_dict, prefix)
        for name in (name for name in OPTIONAL if prefix + name in state_dict):
            shape, held = state_dict[prefix + name].shape, self._buffers[name]
            if held is None or (held.shape != shape and name == "multiplier" and shape in self._multiplier_shapes()):
                self._set_optional({name: self._blank(name, shape)})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._read_buffers()

    def _blank(self, name: str, shape: Sequence[int]) -> Tensor:
        """A placeholder for the optional buffer `name`. It raises if that buffer cannot have the shape."""
        shapes = [tuple(self.weight_scale.shape) if name.startswith("weight") else (1,)]
        if name not in OPTIONAL or tuple(shape) not in (self._multiplier_shapes() if name == "multiplier" else shapes):
            raise InputError(f"{self._label} cannot take a {name} of shape {list(shape)}")
        dtype = torch.float32 if name in ("multiplier", "input_scale") else torch.int32
        return torch.ones(shape, dtype=dtype, device=self.codes.device)

    def expect_buffers(self, optional: Mapping[str, Sequence[int]], bias: bool, dtype: torch.dtype) -> None:
        """Make just these optional buffers, and a bias or none, for a checkpoint to fill before `finish_loading`."""
        blanks = {name: self._blank(name, shape) for name, shape in optional.items()}
        self._set_optional(dict.fromkeys(OPTIONAL) | blanks)
        if self._like.is_meta:
            self._like = self._like.to(dtype)
        if not bias:
            self.register_parameter("bias", None)
        elif self.bias is None:
            self._add_bias()

    def _add_bias(self) -> None:
        zeros = torch.zeros(self.weight_scale.shape, dtype=self._like.dtype, device=self.codes.device)
        self.register_parameter("bias", nn.Parameter(zeros, requires_grad=False))

    def finish_loading(self) -> None:
        """Call this after assigning the buffers of a state dict directly."""
        for name in self._non_persistent_buffers_set:
            self._buffers[name] = torch.zeros_like(self.get_buffer(name), device=self.codes.device)
        if not self.rotation.is_meta:
            self._set_rotation(int(self.rotation), self._has_zero_point())
        self._read_buffers()

    def _quantize_entries(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Replace the float weight in `state_dict` with codes, using this layer's smoothing and rotation."""
        weight = state_dict[prefix + "weight"]
        if weight.shape != self.weight.shape or not weight.is_floating_point() or self.weight_zero_point is not None:
            return  # it is reported as unexpected, and the codes as missing
        check_finite(self._label, weight)
        weight = state_dict.pop(prefix + "weight").detach().to(self._like.device)
        weight = weight.T if self.is_transposed else weight
        codes, scale = self._quantized(weight, self.multiplier, None)
        new = {name: self._buffers[name] for name in (*OPTIONAL, "rotation")} | {"codes": codes, "weight_scale": scale}
        new["weight_sum"] = None if self.weight_sum is None else codes.sum(dim=-1, dtype=torch.int32)
        state_dict.update({prefix + name: tensor for name, tensor in new.items() if tensor is not None})

    def _multiplier_shapes(self) -> list[tuple[int, ...]]:
        return [self.weight_shape()[-1:]]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({legacy.LAYER_ATTRIBUTES.get(name, name): value for name, value in state.items()})
        for name in OPTIONAL:  # older pickles lack some
            self._buffers.setdefault(name, None)
        if "input_key" not in vars(self):
            self._read_buffers()


def move_weight(state_dict: dict[str, Tensor], old: str, weights: Mapping[str, Tensor]) -> None:
    """Replace the entry `old` with `weights`. Another tool's scales for it go along, so that the layer refuses them."""
    del state_dict[old]
    state_dict.update(weights)
    for key in [key for key in state_dict if key.startswith(f"{old}_") and "scale" in key.removeprefix(old)]:
        state_dict[next(iter(weights)) + key.removeprefix(old)] = state_dict.pop(key)


def int8_layers(model: nn.Module) -> dict[str, Int8Layer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Int8Layer)}
