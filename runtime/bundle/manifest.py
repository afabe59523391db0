"""The manifest: what a bundle holds, what it was built for, and the interface of each module."""

from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from ait_diffusion.runtime.bundle.limits import MAX_CONTROLNETS

FORMAT_VERSION = 2  # Version 1 lacks the fields that have defaults, and opens without them.

FamilyName = Literal["sd", "sdxl", "lcm"]

# Names that bundles store, some of them inside their libraries.
CFG_BATCH = "rows"  # The UNet's batch dimension: two rows for each image with guidance, one for each without.
IMAGE_INDEX = "owner"  # The UNet's input that gives the image of each of those rows.
RESIDUAL = (
    "residual"  # How the names start of a ControlNet's outputs, which the UNet takes under the same names.
)
IMAGE_CONTEXT = "image_context"  # The UNet's input with an IP-Adapter's keys and values, for every layer.


def numbered(name: str, index: int) -> str:
    """The first ControlNet's parts and modules have plain names, and the others' end in _2, _3 and so on."""
    return f"{name}_{index + 1}" if index else name


def unet_module(*, control: bool, image_prompt: bool) -> str:
    """The variant of the step that takes ControlNets' residuals, an IP-Adapter's context, both or neither."""
    return "unet" + "_control" * control + "_ip" * image_prompt


class Record(BaseModel):
    """An alias is the key under which a field is stored."""

    model_config = ConfigDict(extra="forbid", validate_by_name=True, serialize_by_alias=True)


class Range(Record):
    min: int
    max: int

    def __contains__(self, value: int) -> bool:
        return self.min <= value <= self.max

    def __str__(self) -> str:
        return f"{self.min}" if self.min == self.max else f"{self.min}:{self.max}"


class Extent(Range):
    """Widths or heights in pixels. `native` is the default, and what the kernels were tuned for."""

    native: int
    multiple: int = 8


class Axis(NamedTuple):
    """`dim`'s size times `factor`, or over `divisor` and rounded up. A static axis has no `dim`."""

    factor: int
    dim: str | None
    divisor: int = 1

    def size(self, dims: Mapping[str, int]) -> int:
        return -(-self.factor * dims[self.dim] // self.divisor) if self.dim else self.factor


@cache
def _parse_axis(axis: int | str) -> Axis:
    if isinstance(axis, int):
        return Axis(axis, None)
    factor, _, dim = axis.rpartition("*")
    dim, _, divisor = dim.partition("/")
    return Axis(int(factor or 1), dim, int(divisor or 1))


class TensorSpec(Record):
    """A contiguous tensor. Each axis is a size, the name of a dimension, "8*height" or "height/2"."""

    shape: list[int | str]
    dtype: str

    @property
    def axes(self) -> list[Axis]:
        return [_parse_axis(axis) for axis in self.shape]

    def size(self, dims: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(axis.size(dims) for axis in self.axes)


class Interface(Record):
    """What a module takes and returns. Weights are passed after the inputs, in this order."""

    dims: dict[str, Range]
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    weights: dict[str, TensorSpec]


class Tolerance(Record):
    """The relative L2 error allowed against the reference module in fp32, at one shape."""

    dims: dict[str, int]
    bound: float

    @property
    def where(self) -> str:
        return ", ".join(f"{name} {size}" for name, size in self.dims.items())


class Verification(Tolerance):
    error: float

    @property
    def passed(self) -> bool:
        """False too if either number is NaN."""
        return self.error <= self.bound


class ReferenceCase(Tolerance):
    """Inputs, and the reference outputs for them, kept by a build that could not run its modules."""

    modules: list[str]  # Run in this order.
    file: str


class EndToEndReference(Tolerance):
    """A batch of requests, and a file with their input images and the reference pipeline's results."""

    requests: list[dict[str, Any]]
    file: str


class ModuleSpec(Interface):
    library: str
    weights_file: str
    weights_of: str | None = None  # The module whose weights, and file, it shares.
    rewrites: dict[str, int] = {}
    kernels: dict[str, int] = {}  # How many ops each kind of kernel won.
    fallbacks: list[str] = []  # What failed, so that the libraries' kernels stand in for tuned ones.
    verified: list[Verification] = []
    references: list[ReferenceCase] = []

    @property
    def uses_triton(self) -> bool:
        return "triton" in self.kernels


class File(Record):
    size: int
    sha256: str
    crc32: int | None = None  # For the check of the weights at every load.


class Latents(Record):
    channels: int
    vae_scale_factor: int = Field(alias="pixels")
    scaling_factor: float


class Text(Record):
    norm_eps: float  # Of the text encoder's last norm, which `clip_skip` applies to an earlier layer.
    zero_negative: bool  # Whether zeros stand for a missing negative prompt, as in SDXL.
    pools_at_largest_id: bool = True  # As transformers does if a configuration's end token is the legacy 2.


class IpAdapterSpec(Record):
    is_plus: bool  # Whether it reads the image encoder's hidden states, and not its pooled embedding.
    embedding_shape: list[int]  # Of what it reads, for one image.
    layers: dict[str, int]  # The width of each cross-attention layer, in the order of their keys and values.


class Manifest(Record):
    format: Literal["ait-diffusion-bundle"] = "ait-diffusion-bundle"
    format_version: int = FORMAT_VERSION
    backend: Literal["inductor", "aitemplate"]
    source: str
    revision: str | None
    changes: dict[str, str] = {}  # To the source: its "vae", "controlnet", "prediction_type" and so on.
    family: FamilyName
    device_type: Literal["cpu", "cuda"]
    architecture: str  # "sm_90" for a GPU, "x86_64" for a CPU.
    cpu_features: list[str]  # Instruction sets that the modules may use.
    dtype: str
    versions: dict[str, str]
    width: Extent
    height: Extent
    max_batch: int
    latents: Latents
    text: Text
    safety_checker: bool
    loras: dict[str, str] = {}  # The file of each LoRA that requests can name.
    inversions: dict[str, str] = {}  # The file of each textual inversion's word.
    ip_adapter: IpAdapterSpec | None = None
    tuned: bool = True  # False after a build without the GPU, or if a module has fallbacks.
    verified: bool = True  # False after a build without the GPU.
    pdl: bool = True  # Whether CUDA graphs use programmatic dependent launch, on GPUs that have it.
    end_to_end: list[Verification] = Field([], alias="picture")  # Whole images against diffusers'.
    # Stored instead by a build without the GPU.
    end_to_end_references: list[EndToEndReference] = Field([], alias="picture_references")
    build_key: str = ""  # A hash of all that the build depended on.
    modules: dict[str, ModuleSpec]
    files: dict[str, File]

    @property
    def controlnets(self) -> int:
        return sum(numbered("control", index) in self.modules for index in range(MAX_CONTROLNETS))

    @property
    def has_fused_controlnet(self) -> bool:
        """Release 0.1.0 built its one ControlNet into the UNet's module."""
        return "control" in self.modules["unet"].inputs
