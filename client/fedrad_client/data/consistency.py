"""Checks that compare a site's cases with each other."""

import hashlib
from collections import Counter
from collections.abc import Mapping

import numpy as np

from fedrad_client.data.cases import Case
from fedrad_client.imaging.preprocessing import subsample_voxels
from fedrad_client.imaging.volume import Volume
from fedrad_common.errors import ValidationIssue, format_count
from fedrad_common.planning.fingerprint import ScanIdentity


def compute_scan_identity(scan: Volume) -> ScanIdentity:
    """Return the channel count and a digest of a canonical scan, whatever its format and dtype."""
    values = subsample_voxels(scan.voxels[0]).astype(np.float32)
    return ScanIdentity(channels=len(scan.voxels), digest=hashlib.sha256(values.data).hexdigest())


def find_inconsistencies(
    cases: list[Case], identities: Mapping[str, ScanIdentity]
) -> list[ValidationIssue]:
    """Find cases with a minority channel count, or with the scan of another patient.

    `identities` is keyed by case id. Cases without an entry are not checked.
    """
    channel_counts = Counter(identity.channels for identity in identities.values())
    expected_count = max(channel_counts, key=channel_counts.__getitem__, default=0)
    issues = []
    cases_by_digest: dict[str, Case] = {}
    for case in cases:
        if case.id not in identities:
            continue
        identity, location = identities[case.id], f"case {case.id}"
        if identity.channels != expected_count:
            cause = (
                f"it has {format_count(identity.channels, 'channel')}, "
                f"and most cases have {expected_count}"
            )
            issues.append(ValidationIssue(location, cause, "Give every case the same channels."))
        # A duplicate could be in the training split as one patient, and be tested as the other.
        original = cases_by_digest.setdefault(identity.digest, case)
        if original.patient_key != case.patient_key:
            cause = f"it has the same scan as the case {original.id}, which has another patient"
            remedy = "Exclude one in site.yaml, or give both one patient_id in cases.csv."
            issues.append(ValidationIssue(location, cause, remedy))
    return issues
