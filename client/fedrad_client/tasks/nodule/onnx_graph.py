"""A nodule model as one ONNX graph, from a window in HU to the mask, risk and triage zone."""

import torch
from torch import nn

from fedrad_client.tasks.export_specs import OnnxGraph
from fedrad_client.tasks.nodule.postprocessing import TriagePostprocessor
from fedrad_common.models.directory import ModelDescription
from fedrad_common.networks.nodule import compute_risks
from fedrad_common.planning.plan import Plan
from fedrad_common.tasks.nodule.triage import assign_zone

LUNG_HU = -850.0


class _NodulePipeline(nn.Module):
    def __init__(self, network: nn.Module, description: ModelDescription) -> None:
        super().__init__()
        self.network = network
        self._window = description.plan.preprocessing.windows[0]
        self._triage = TriagePostprocessor.from_study(description.study, description.calibration)

    def forward(self, hu: torch.Tensor, spacing_mm: torch.Tensor) -> tuple[torch.Tensor, ...]:
        window, calibration = self._window, self._triage.calibration
        assert window
        image = (hu.clamp(window.low, window.high) - window.mean) / window.deviation
        output = self.network(image, spacing_mm)
        raw, aleatoric, epistemic = compute_risks(output)
        risk = (calibration.slope * raw.logit() + calibration.intercept).sigmoid()
        logits = output.segmentation.logits
        has_mask = logits.amax((1, 2, 3, 4)) > 0
        zone = assign_zone(calibration, risk, epistemic, has_mask, self._triage.settings)
        return logits.sigmoid(), risk, aleatoric * self._triage.has_aleatoric, epistemic, zone


def create_nodule_graph(network: nn.Module, description: ModelDescription) -> OnnxGraph:
    """Return the graph of `network` with its normalisation, calibration and triage."""
    plan = description.plan
    return OnnxGraph(
        module=_NodulePipeline(network, description).eval(),
        input_names=["hu", "spacing_mm"],
        output_names=["outline", "probability", "aleatoric", "epistemic", "zone"],
        example_inputs=_create_phantom(plan, radius_mm=4),
        test_inputs=[_create_phantom(plan, radius_mm=3), _create_phantom(plan, radius_mm=7)],
        to_probabilities=lambda outputs: torch.cat([output.flatten() for output in outputs[:-1]]),
    )


def _create_phantom(plan: Plan, radius_mm: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a window with a sphere of soft tissue in lung, and its spacing."""
    spacing_mm = plan.preprocessing.spacing_mm
    axes = [
        (torch.arange(side) - (side - 1) / 2) * step_mm
        for side, step_mm in zip(plan.patch_size, spacing_mm, strict=True)
    ]
    inside = torch.stack(torch.meshgrid(axes, indexing="ij")).norm(dim=0) < radius_mm
    return torch.where(inside, 0.0, LUNG_HU)[None, None], torch.tensor([spacing_mm])
