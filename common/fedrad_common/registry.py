"""The tasks, networks and strategies that a study can name, and their compatibility.

An entry refers to its code as `module:attribute`, so the server and the sites import only their
own side. A plug-in adds entries by pointing a `fedrad.plugins` entry point at a list of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, Self

from fedrad_common import options
from fedrad_common.disclosure import Disclosure, declare_generated_images
from fedrad_common.errors import UserError, suggest_alternative
from fedrad_common.name_normalization import normalize_name
from fedrad_common.settings_file import Section

if TYPE_CHECKING:
    from fedrad_common.config.study import Study
    from fedrad_common.tasks.definition import TaskDefinition

Stage = Literal["outline", "malignancy"]

_UPGRADE_GUIDE = "See 'Upgrading a task plug-in' in docs/plugins.md."


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A named component that a study can select."""

    name: str
    # The server and its sites must have the same version. Increment it on an incompatible change.
    version: int = 1
    # True: the loss may be captured as a CUDA graph. A task or network must then run the same
    # kernels on every batch, and a strategy must change its one network only in place, add no
    # hooks, and follow each loss with its backward pass.
    static: bool = False


@dataclass(frozen=True, kw_only=True)
class TaskEntry(Entry):
    """A learning problem. Raises `UserError` if given the fields of fedrad 0.4."""

    definition: str  # a subclass of `fedrad_common.tasks.definition.TaskDefinition`
    site: str  # a subclass of `fedrad_client.tasks.base.Task`

    def __new__(cls, **fields: Any) -> Self:
        if "planner" in fields:
            raise UserError(
                f"The task '{fields.get('name')}' uses the task interface of fedrad 0.4. Move its "
                "`planner`, `summarise` and `score` into a `TaskDefinition` subclass, and pass "
                f"that as `TaskEntry(definition=...)`. {_UPGRADE_GUIDE}"
            )
        return super().__new__(cls)

    def load_definition(self) -> TaskDefinition:
        """Import the task's definition, and return its shared instance."""
        return _instantiate_once(self.definition)


@dataclass(frozen=True, kw_only=True)
class NetworkEntry(Entry):
    """A network architecture, and its constraints for the planner."""

    build: str  # (shape, **options) -> torch.nn.Module
    tasks: tuple[str, ...]
    options: type[Section] = Section
    patch_multiple: int = 1  # in addition to the multiple that the planned strides require
    takes_any_size: bool = True  # False: its input always has the planned patch size
    allows_strided_stem: bool = False  # True: the first of the shape's strides may be over 1
    memory_factor: float = 1.0  # memory per voxel, relative to DynUNet
    stage: Stage | None = None  # the stage that it replaces in the nodule task; None: it has both
    learning_rate_factor: float = 1.0


@dataclass(frozen=True, kw_only=True)
class StrategyEntry(Entry):
    """A federated optimisation method, and the data that it requires from sites."""

    server: str  # a subclass of `fedrad_server.strategies.FedAvg`
    site: str  # a subclass of `fedrad_client.training.strategies.FedAvg`
    options: type[Section] = Section
    tasks: tuple[str, ...] | None = None  # None: every task
    shared_model: bool = True  # False: the only final models are those of the sites
    pools_data: bool = False  # True: one site trains on all sites' data, so simulations only
    works_on_sums: bool = True  # False: the server needs each site's model, so no masking
    releases_images: bool = False  # True: sites send generated images, whatever the options
    # (task, plan, patients, min_patients, directory) -> Weights: generates them at a site
    image_generator: str = "fedrad_client.tasks.outcome.representatives:get_released_images"
    disclosures: str | None = None  # (study) -> Iterable[Disclosure], for any other data sent
    network_wrapper: str | None = None  # (network, plan, **options) -> torch.nn.Module
    # True only if everything that a site sends and stores derives from the gradients of its loss.
    allows_dp: bool = False
    allows_server_momentum: bool = False  # True only if the server averages nothing but weights
    learning_rate_factor: float = 1.0
    classifier: Literal["network", "elm", "examples"] = "network"  # "examples" trains no head
    personal: bool = False  # True: each site has its own final model besides the shared one

    @property
    def sends_model(self) -> bool:
        """Whether sites send model updates to the server."""
        return self.shared_model or not self.works_on_sums

    def list_disclosures(self, study: Study) -> Iterator[Disclosure]:
        """Yield the data that sites send in `study` beyond their term of the summed update."""
        if not self.works_on_sums:
            yield Disclosure(
                "The server receives each site's own model, and can pass it on to other sites.",
                "allow_single_models",
                f"the strategy '{self.name}' takes this site's own model, unmasked",
            )
        if self.releases_images:
            description = "Sent once: images that were generated from the site's scans."
            yield declare_generated_images(self.name, description)
        if self.disclosures:
            yield from resolve_name(self.disclosures)(study)


_SEGMENTATION_NETWORKS = "fedrad_common.networks.segmentation"
_DECLARATIONS = "fedrad_common.strategies.declarations"


def _create_fedavg_variant(name: str, server: str, site: str, **fields: Any) -> StrategyEntry:
    return StrategyEntry(
        name=name,
        server=f"fedrad_server.strategies:{server}",
        site=f"fedrad_client.training.strategies:{site}",
        allows_dp=True,
        allows_server_momentum=fields.get("shared_model", True),
        static=True,
        **fields,
    )


def _create_strategy_entry(name: str, server: str, site: str, **fields: Any) -> StrategyEntry:
    return StrategyEntry(
        name=name,
        server=f"fedrad_server.strategies.{server}",
        site=f"fedrad_client.training.strategies.{name}:{site}",
        **fields,
    )


_BUILT_IN_ENTRIES: list[Entry] = [
    TaskEntry(
        name="segmentation",
        definition="fedrad_common.tasks.segmentation.definition:SegmentationDefinition",
        site="fedrad_client.tasks.segmentation.task:SegmentationTask",
        static=True,
    ),
    TaskEntry(
        name="nodule",
        definition="fedrad_common.tasks.nodule.definition:NoduleDefinition",
        site="fedrad_client.tasks.nodule.task:NoduleTask",
    ),
    TaskEntry(
        name="outcome",
        definition="fedrad_common.tasks.outcome.definition:OutcomeDefinition",
        site="fedrad_client.tasks.outcome.task:OutcomeTask",
    ),
    NetworkEntry(
        name="aga-net",
        build="fedrad_common.networks.nodule:aga_net",
        tasks=("nodule",),
        options=options.AgaNetOptions,
    ),
    *(
        NetworkEntry(
            name=name,
            build=f"fedrad_common.networks.nodule:{name.replace('-', '_')}",
            tasks=("nodule",),
            stage="malignancy",
            learning_rate_factor=0.3,
        )
        for name in ("resnet50", "densenet121", "efficientnet-b3")
    ),
    NetworkEntry(
        name="resnet18",
        build="fedrad_common.networks.resnet:ResNet18",
        tasks=("outcome",),
        options=options.ResNetOptions,
    ),
    *(
        NetworkEntry(
            name=name,
            build=f"{_SEGMENTATION_NETWORKS}:{name.replace('-', '_')}",
            tasks=("segmentation", "nodule"),
            options=options.ConvolutionOptions,
            memory_factor=memory_factor,
            stage="outline",
            static=True,
        )
        for name, memory_factor in (
            ("dynunet", 1.0),
            ("unet", 1.0),
            ("attention-unet", 1.6),
        )
    ),
    NetworkEntry(
        name="residual-unet",
        build=f"{_SEGMENTATION_NETWORKS}:residual_unet",
        tasks=("segmentation",),
        options=options.ConvolutionOptions,
        allows_strided_stem=True,
        memory_factor=0.6,
        static=True,
    ),
    NetworkEntry(
        name="compact-unet",
        build=f"{_SEGMENTATION_NETWORKS}:compact_unet",
        tasks=("segmentation",),
        options=options.ConvolutionOptions,
        learning_rate_factor=3.0,
        static=True,
    ),
    NetworkEntry(
        name="swin-unetr",
        build=f"{_SEGMENTATION_NETWORKS}:swin_unetr",
        tasks=("segmentation",),
        options=options.SwinOptions,
        patch_multiple=32,
        takes_any_size=False,  # its attention windows depend on the size
        memory_factor=4.0,
        learning_rate_factor=0.5,
        static=True,
    ),
    _create_fedavg_variant("fedavg", "FedAvg", "FedAvg"),
    _create_fedavg_variant("fedprox", "FedAvg", "FedProx", options=options.FedProxOptions),
    _create_fedavg_variant("central", "Central", "FedAvg", pools_data=True),
    _create_fedavg_variant("local", "FedAvg", "Local", shared_model=False),
    _create_strategy_entry(
        "adaptive",
        "summed:Adaptive",
        "Adaptive",
        options=options.AdaptiveOptions,
        tasks=("nodule",),
        disclosures=f"{_DECLARATIONS}:list_adaptive_disclosures",
        allows_dp=True,
    ),
    # Plain SGD needs a far higher learning rate than AdamW.
    _create_strategy_entry(
        "scaffold", "summed:Scaffold", "Scaffold", learning_rate_factor=100, static=True
    ),
    _create_strategy_entry(
        "moon", "fedavg:FedAvg", "Moon", options=options.MoonOptions, tasks=("outcome",)
    ),
    _create_strategy_entry(
        "harmofl",
        "summed:Uniform",
        "HarmoFL",
        options=options.HarmoFLOptions,
        network_wrapper=f"{_DECLARATIONS}:wrap_harmofl_network",
        static=True,
    ),
    _create_strategy_entry(
        "pfedme",
        "summed:PFedMe",
        "PFedMe",
        options=options.PFedMeOptions,
        learning_rate_factor=30,
        static=True,
        personal=True,
    ),
    _create_strategy_entry(
        "pfedfsl",
        "pfedfsl:PFedFSL",
        "PFedFSL",
        options=options.PFedFSLOptions,
        tasks=("outcome",),
        shared_model=False,
        works_on_sums=False,
        disclosures=f"{_DECLARATIONS}:list_pfedfsl_disclosures",
        classifier="examples",
    ),
    _create_strategy_entry(
        "rflm",
        "rflm:Rflm",
        "Rflm",
        options=options.RflmOptions,
        tasks=("outcome",),
        works_on_sums=False,
        disclosures=f"{_DECLARATIONS}:list_rflm_disclosures",
        classifier="elm",
        personal=True,
    ),
]


@cache
def _instantiate_once(class_reference: str) -> Any:
    return resolve_name(class_reference)()


@cache
def _load_entries() -> list[Entry]:
    entries = list(_BUILT_IN_ENTRIES)
    for plugin in entry_points(group="fedrad.plugins"):
        try:
            entries += plugin.load()
        except ImportError as error:
            raise UserError(
                f"The plug-in '{plugin.name}' cannot be imported: {error}. Install its "
                f"dependencies, upgrade it or uninstall it. {_UPGRADE_GUIDE}"
            ) from error
    return entries


def list_entries[E: Entry](entry_type: type[E]) -> list[E]:
    """Return the built-in and plug-in entries of `entry_type`."""
    return [entry for entry in _load_entries() if isinstance(entry, entry_type)]


def get_entry[E: Entry](entry_type: type[E], name: str) -> E:
    """Return the entry called `name`, ignoring case and punctuation.

    Raises `UserError` unless exactly one installed entry matches.
    """
    entries = list_entries(entry_type)
    normalized_name = normalize_name(name)
    matches = [entry for entry in entries if normalize_name(entry.name) == normalized_name]
    noun = entry_type.__name__.removesuffix("Entry").lower()
    if not matches:
        suggestion = suggest_alternative(name, (entry.name for entry in entries))
        raise UserError(f"No {noun} named '{name}' is installed. {suggestion}")
    if len(matches) > 1:
        raise UserError(f"Two installed packages have a {noun} named '{name}'. Remove one.")
    return matches[0]
