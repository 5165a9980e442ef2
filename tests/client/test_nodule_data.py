"""Finding a site's nodules in crops, whole scans and tables."""

from dataclasses import replace

import numpy as np
import pytest

from fedrad.demo.nodules import generate_lung_scan, write_site
from fedrad.split import split_dataset
from fedrad_client.check.site import check_site
from fedrad_client.data.cases import map_cases
from fedrad_client.imaging.image_files import read_volume, write_nifti
from fedrad_client.imaging.volume import Volume
from fedrad_client.sources.directory import DirectorySource
from fedrad_client.tasks.nodule.scans import NoduleScan
from fedrad_common.config.study import Study
from fedrad_common.errors import UserError
from tests.support import nodules

HEADER = "case_id,coordX,coordY,coordZ,malignant\n"


def read_nodules(directory):
    """Each case's nodules as (label, whether outlined), and all that is wrong."""
    study = nodules.create_study()
    listing = DirectorySource(directory).list_cases(study.data_spec)
    scans, unusable = map_cases(
        "", listing.cases, lambda c: NoduleScan.from_case(c, study.data_spec, labeled=True)
    )
    found = {
        name: [(nodule.label, nodule.voxels is not None) for nodule in scan.nodules]
        for name, scan in scans.items()
    }
    return found, " ".join(map(str, listing.issues + unusable))


@pytest.fixture
def site(tmp_path):
    nodules.write_scan(tmp_path / "site", "1.3.6.1")
    return tmp_path / "site"


@pytest.mark.parametrize(
    "tables",
    [
        {"cases.csv": HEADER + nodules.format_table_rows("1.3.6.1")},
        {
            "annotations.csv": "seriesuid"
            + HEADER[7:]
            + nodules.format_table_rows("1.3.6.1")
            + nodules.format_table_rows("9")
        },
        {
            "cases.csv": "case_id,patient_id\n1.3.6.1,p\n",
            "Nodules.CSV": "Our nodules\n\nCase ID;Coord X;COORD_Y;coordz;Malignant\n"
            + nodules.format_table_rows("1", ("Yes", "no"))
            .replace(",", ",0;")
            .replace("1,0;", "1.3.6.1;"),
        },
    ],
)
def test_positions_find_their_outlines_whichever_table_has_them(site, tables):
    for name, text in tables.items():
        (site / name).write_text(text)
    assert read_nodules(site) == ({"1.3.6.1": [(1, True), (0, True)]}, "")


def test_a_nodule_may_lack_its_mask_its_label_or_its_row(site):
    nodules.write_scan(site, "b", seed=1, with_mask=False)
    nodules.write_scan(site, "healthy", seed=2, with_mask=False)
    first = nodules.format_table_rows("1.3.6.1").splitlines()[0]
    (site / "cases.csv").write_text(f"{HEADER}{first}\n{nodules.format_table_rows('b', ('', '0'))}")
    expected = {"1.3.6.1": [(1, True), (None, True)], "b": [(None, False), (0, False)]}
    assert read_nodules(site) == (expected, "")


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("case_id,malignant\n1.3.6.1,1\n", "does not say which is malignant"),
        ("case_id,malign\n1.3.6.1,1\n", "Did you mean 'malign'"),
        (HEADER + "1.3.6.1,-50,46,-186,1\n", "row 2, lies outside the scan"),
        (HEADER + "1.3.6.1,50,,-186,1\n", "has the position '50', '', '-186'"),
        (HEADER + nodules.format_table_rows("1.3.6.1", ("1", "4")), "its malignant is '4'"),
        (HEADER + nodules.format_table_rows("1.3.6.1") * 2, "lie in the same mask component"),
        (HEADER + nodules.format_table_rows("other"), "matches no scan"),
        (
            HEADER.replace("malignant", "patient_id") + nodules.format_table_rows("1.3.6.1", "pq"),
            "differs from an earlier row",
        ),
    ],
)
def test_a_table_that_cannot_be_trusted_is_explained(site, table, words):
    (site / "cases.csv").write_text(table)
    assert words in read_nodules(site)[1]


def test_a_sites_own_table_loses_no_nodule_and_takes_any_minus_and_comma(site):
    rows = "case_id;coordX;coordY;coordZ;malignant\n1.3.6.1;50,125;\N{MINUS SIGN}46;-186,125;1\n"
    (site / "nodules.csv").write_text(rows, encoding="utf-8")
    assert read_nodules(site) == ({"1.3.6.1": [(1, True), (None, True)]}, "")
    (site / "nodules.csv").write_text(rows + "1.3.6.l;0;0;0;1\n", encoding="utf-8")
    assert "row 3, matches no scan" in read_nodules(site)[1]


def test_a_mask_shows_where_to_look_only_if_the_crop_is_not_centred(tmp_path):
    for name, position in (("centred", (30, 20, 18)), ("off", (10, 20, 18))):
        volumes = generate_lung_scan(
            np.random.default_rng(0), (64, 40, 36), 2, [(np.array(position), False)]
        )
        for kind, volume in zip(("images", "labels"), volumes, strict=True):
            write_nifti(tmp_path / kind / f"{name}.nii.gz", volume)
    spec = replace(nodules.create_study().data_spec, requires_ground_truth=False)
    cases = DirectorySource(tmp_path).list_cases(spec).cases
    starts = [
        NoduleScan.from_case(c, nodules.create_study().data_spec, labeled=False).nodules[0].seed[0]
        for c in cases
    ]
    assert starts == pytest.approx([39.5, 12.5], abs=0.5)


def test_a_benign_scan_has_only_benign_nodules(site):
    (site / "cases.csv").write_text("case_id,malignant\n1.3.6.1,0\n")
    assert read_nodules(site) == ({"1.3.6.1": [(0, True), (0, True)]}, "")


def test_a_whole_scan_needs_to_say_where_and_a_lung_is_no_nodule(site):
    (site / "cases.csv").write_text("case_id,malignant\n1.3.6.1,0\n")
    mask = read_volume(path := site / "labels/1.3.6.1.nii.gz")
    write_nifti(path, Volume(np.ones_like(mask.voxels), mask.affine))
    assert "the limit for a nodule is" in read_nodules(site)[1]
    path.unlink()
    assert "neither a mask nor nodule coordinates" in read_nodules(site)[1]


@pytest.mark.parametrize("change", [lambda hu: hu + 1024, lambda hu: hu / 1000])
def test_values_that_are_not_hounsfield_units_are_refused(tmp_path, change):
    scan = read_volume(path := write_site(tmp_path, 0, 1) / "images/case-001.nii.gz")
    write_nifti(path, Volume(change(scan.voxels), scan.affine))
    assert "Hounsfield" in read_nodules(tmp_path)[1]


def test_splitting_keeps_each_nodules_row(site, tmp_path):
    nodules.write_scan(site, "b", seed=1)
    (site / "cases.csv").write_text(
        HEADER + nodules.format_table_rows("1.3.6.1") + nodules.format_table_rows("b", "01")
    )
    split_dataset(site, tmp_path / "out", sites=1)
    assert read_nodules(tmp_path / "out/site-1") == read_nodules(site)


def test_splitting_passes_over_annotations_of_another_kind(site, tmp_path):
    (site / "annotations.csv").write_text("reader,remark\nA,fine\n")
    assert len(split_dataset(site, tmp_path / "out", sites=1)["site-1"]) == 1


def test_the_tasks_own_strategy_is_only_a_default():
    typed = {"Name": "n", "TASK": "Nodule", "Target": "malignant"}
    assert Study.from_dict(typed).strategy.name == "adaptive"
    assert Study.from_dict(typed | {"Strategy": "FedAvg"}).strategy.name == "fedavg"


def test_the_check_names_what_a_nodule_lacks_and_trains_a_step(site):
    nodules.write_scan(site, "b", seed=1, with_mask=False)
    (site / "cases.csv").write_text(
        HEADER + nodules.format_table_rows("1.3.6.1") + nodules.format_table_rows("b", ("", "1"))
    )
    checkup = check_site(site, study=nodules.create_study(), invite=None, state=None, device="cpu")
    assert "case b: its nodule 1 has no malignant" in checkup.notes and checkup.training


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"modality": "MR"}, "is for CT"),
        ({"clinical": "age"}, "does not use it"),
        ({"task": "outcome", "triage": {}}, "triage: there is no such key"),
        ({"network": "swin-unetr"}, "does not support the task"),
    ],
)
def test_settings_of_other_tasks_are_refused(changes, words):
    with pytest.raises(UserError, match=words):
        nodules.create_study(**changes)
