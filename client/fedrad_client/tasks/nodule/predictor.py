"""The nodule task's predictor."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedrad_client.data.cache import Sample
from fedrad_client.data.cases import Case
from fedrad_client.data.points import LPS_SIGNS
from fedrad_client.imaging.volume import Volume
from fedrad_client.tasks.nodule import morphology, scores
from fedrad_client.tasks.nodule.inference import NodulePrediction, predict_nodule
from fedrad_client.tasks.nodule.overlay import render_nodule_row, stack_nodule_rows
from fedrad_client.tasks.nodule.postprocessing import TriagePostprocessor
from fedrad_client.tasks.nodule.preprocessor import count_nodules, get_patient_hash, load_region
from fedrad_client.tasks.nodule.scans import Box, NoduleScan
from fedrad_client.tasks.prediction import LabelMap, Prediction, Predictor
from fedrad_common.aggregation.sums import Sums
from fedrad_common.tasks.nodule.calibration import compute_calibration_sums
from fedrad_common.tasks.nodule.metrics import compute_validation_sums
from fedrad_common.tasks.nodule.triage import get_triage_settings

TISSUE_THRESHOLD_HU = -400


class NodulePredictor(Predictor):
    """Predicts one row per nodule, and a label map in which each nodule has its row's number."""

    def predict_case(self, case: Case, *, labeled: bool = False) -> Prediction:
        """With `labeled`, each row includes its scores, so only one region is in memory at once."""
        nodule_scan = NoduleScan.from_case(case, self.study.data_spec, labeled=labeled)
        scan, nodules = nodule_scan.scan, nodule_scan.nodules
        if not labeled:
            nodules = [replace(nodule, voxels=None, label=None) for nodule in nodules]
        triage = TriagePostprocessor.from_study(self.study, self.postprocessor.calibration)
        labels = np.zeros(scan.size, np.uint8, "F")
        rows, overlay_rows = [], []
        for number, nodule in enumerate(nodules, start=1):
            region, box = nodule_scan.extract_region(
                nodule, self.plan.patch_size, self.plan.preprocessing, for_any_size=True
            )
            prediction = predict_nodule(self.network, region, self.plan, self.device)
            mask = prediction.compute_mask()
            labels[box][mask] = number
            row = {"nodule": number} | _measure_nodule(prediction, mask, box, scan)
            row |= triage.create_row(prediction.risk, bool(mask.any()), region.label)
            if region.mask is not None:
                row |= self._score_mask(prediction, mask)
            rows.append(row)
            overlay_rows.append(render_nodule_row(prediction, mask, _format_caption(row)))
        names = [f"nodule {row['nodule']}" for row in rows]
        return Prediction(
            rows=rows,
            overlay=stack_nodule_rows(
                overlay_rows, has_reference=any("dice" in row for row in rows)
            ),
            label_map=LabelMap(Volume(labels[None], scan.affine), nodule_scan.original_grid, names),
        )

    def validate_samples(self, samples: Sequence[Sample]) -> Sums:
        triage = TriagePostprocessor.from_study(self.study, self.postprocessor.calibration)
        rows = []
        for sample in samples:
            for prediction in self._predict_sample(sample):
                region, mask = prediction.region, prediction.compute_mask()
                row = triage.create_row(prediction.risk, bool(mask.any()), region.label)
                if region.mask is not None:
                    row |= scores.score_overlap(mask, region)
                rows.append(row)
        return compute_validation_sums(len(samples), rows)

    def compute_calibration_sums(self, samples: Sequence[Sample]) -> Sums:
        rows = []
        for sample in samples:
            for prediction in self._predict_sample(sample):
                label, risk = prediction.region.label, prediction.risk
                if label is not None:
                    rows.append((label, risk.raw, risk.epistemic, get_patient_hash(sample)))
        truth, raw, epistemic, patients = np.reshape(rows, (-1, 4)).T
        settings = get_triage_settings(self.study)
        return compute_calibration_sums(truth.astype(int), raw, epistemic, patients, settings)

    def _predict_sample(self, sample: Sample) -> Iterator[NodulePrediction]:
        for index in range(count_nodules(sample)):
            yield predict_nodule(self.network, load_region(sample, index), self.plan, self.device)

    def _score_mask(self, prediction: NodulePrediction, mask: np.ndarray) -> dict[str, Any]:
        window = self.plan.preprocessing.windows[0]
        assert window
        tissue_threshold = (TISSUE_THRESHOLD_HU - window.mean) / window.deviation
        stability = scores.score_stability(self.network, prediction, self.device)
        return scores.score_mask(mask, prediction.region, tissue_threshold) | stability


def _measure_nodule(
    prediction: NodulePrediction, mask: np.ndarray, box: Box, scan: Volume
) -> dict[str, Any]:
    """Return the nodule's LPS world position, diameter and volume. `box` bounds its region."""
    spacing_mm = prediction.region.spacing_mm
    center = prediction.center_mm / spacing_mm + [side.start for side in box]
    x, y, z = ((scan.affine @ [*center, 1])[:3] * LPS_SIGNS).round(1).tolist()
    return {
        "coordX": x,
        "coordY": y,
        "coordZ": z,
        "diameter_mm": round(morphology.compute_diameter_mm(mask, spacing_mm), 2),
        "nodule_ml": round(morphology.compute_volume_mm3(mask, spacing_mm) / 1000, 4),
    }


def _format_caption(row: dict[str, Any]) -> str:
    size = f"{row['diameter_mm']:.1f} mm" if row["diameter_mm"] else "empty mask"
    return f"Nodule {row['nodule']}: {size}, risk {row['probability']:.2f}, {row['triage']}"
