import openpyxl
import pytest

from fedrad import UserError
from fedrad.split import split_dataset
from fedrad_client.data.cases import Case
from fedrad_client.data.splits import SplitAssignment
from fedrad_client.data.table import parse_number, read_table
from fedrad_client.sources.directory import DirectorySource
from fedrad_client.sources.options import SourceOptions
from fedrad_common.config.sections import SplitSettings
from fedrad_common.data_spec import ANY_DATA, DataSpec
from fedrad_common.spreadsheet import write_table
from tests.support.scans import write_site


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def list_cases(directory, exclude=(), **spec_fields):
    source = DirectorySource(directory, SourceOptions(exclude=exclude))
    listing = source.list_cases(DataSpec(**spec_fields))
    return listing.cases, listing.issues


def get_channel_counts(directory, **options):
    cases, issues = list_cases(directory, **options)
    assert not issues
    return {case.id: len(case.images) for case in cases}


def test_nnunet_channels_are_distinguished_from_numbered_cases(tmp_path):
    create_files(
        tmp_path, "imagesTr/NU_86_0000.nii.gz", "imagesTr/NU_86_0001.nii.gz", "Masks/nu_86.NRRD"
    )
    create_files(
        tmp_path,
        *(
            f"{subdirectory}/scan_000{n}.nii"
            for subdirectory in ("imagesTr", "Masks")
            for n in (0, 1)
        ),
    )
    create_files(tmp_path, "imagesTr/._scan_0000.nii", "imagesTr/notes.txt")
    assert get_channel_counts(tmp_path) == {"NU_86": 2, "scan_0000": 1, "scan_0001": 1}


def test_the_channel_count_decides_the_meaning_of_a_suffix_without_masks(tmp_path):
    create_files(tmp_path, "a_0000.nii", "a_0001.nii")
    assert get_channel_counts(tmp_path, requires_ground_truth=False, channel_count=2) == {"a": 2}
    assert get_channel_counts(tmp_path, requires_ground_truth=False, channel_count=1) == {
        "a_0000": 1,
        "a_0001": 1,
    }


@pytest.mark.parametrize(
    "text",
    [
        "case_id,patient_id,split\n007,p1,test\nb,p2,\n",
        "\ufeffCase ID;Patient-ID;SPLIT\r\n007;P1;Test\r\n;;\r\nB.nii;p2;\r\n",
        "Patient, 2026\n\ncase_id\tsubject\tsplit\n7\t p1 \ttesting\n\nb\tp2\n",
        'sep=,\n"split", "PatientID", "CaseID",\ntest,p1,007,\n,p2,b,\n',
        "workbook",
    ],
    ids=range(5),
)
def test_table_dialects_are_detected(tmp_path, text):
    create_files(
        tmp_path,
        *(
            f"{subdirectory}/{name}.nii"
            for subdirectory in ("images", "labels")
            for name in ("007", "b")
        ),
    )
    if text == "workbook":
        workbook = openpyxl.Workbook()
        sheet = workbook.create_sheet()
        for row in (["Title"], [], ["Case_ID", "patient", "split"], [7, "p1", "test"], ["b", "p2"]):
            sheet.append(row)
        workbook.save(tmp_path / "Cases.xlsx")
    else:
        (tmp_path / "cases.csv").write_bytes(text.encode())
    cases, issues = list_cases(tmp_path)
    assert not issues
    assert [(case.id, case.patient_key, case.split) for case in cases] == [
        ("007", "p1", "test"),
        ("b", "p2", None),
    ]


def test_a_table_can_give_the_paths(tmp_path):
    create_files(tmp_path, "t1/x.mha", "t2/x.mha", "seg/y.mha")
    (tmp_path / "cases.csv").write_text("case_id,image,label\na,t1\\x.mha|t2/x.mha,seg/y.mha\n")
    assert get_channel_counts(tmp_path) == {"a": 2}


def test_issues_are_listed_together_and_can_be_excluded(tmp_path):
    create_files(
        tmp_path, *(f"images/{n}.nii" for n in "abcd"), *(f"labels/{n}.nii" for n in "acde")
    )
    (tmp_path / "cases.csv").write_text("case_id,patient_id,split\na,1,tset\nb,2,\nd,3,\nf,4,\n")
    _, issues = list_cases(tmp_path)
    causes = {issue.location[5:]: issue.cause for issue in issues}
    expected = {"a": "'tset'", "b": "no mask", "c": "no patient_id", "e": "no scan", "f": "row 5"}
    assert causes.keys() == expected.keys()
    assert all(fragment in causes[case] for case, fragment in expected.items())
    assert get_channel_counts(tmp_path, exclude="ABCEF") == {"d": 1}


def test_formula_text_is_escaped_and_round_trips(tmp_path):
    row = {"case_id": "=cmd|x", "note": "@a", "hu": "-50"}
    write_table(tmp_path / "cases.csv", [row])
    assert (tmp_path / "cases.csv").read_text().splitlines()[1] == "'=cmd|x,'@a,-50"
    assert read_table(tmp_path / "cases.csv")[0].cells == row


def test_number_formats_are_parsed():
    cells = ["12,5", "0,125", "-1.5e3", "Yes", "FALSE", "1,234", "n/a", "nan", ""]
    assert list(map(parse_number, cells)) == [12.5, 0.125, -1500, 1, 0, None, None, None, None]
    assert {parse_number(text) for text in ("1.250,25", "1,250.25", "1\xa0250,25")} == {1250.25}


def test_accents_match_in_any_unicode_normal_form(tmp_path):
    create_files(tmp_path, "images/Mu\u0308ller.nii", "labels/M\xfcller.nii")
    (tmp_path / "cases.csv").write_text("case_id,patient_id\nM\xdcLLER,1\n", encoding="utf-8")
    assert len(get_channel_counts(tmp_path)) == 1


def create_cases(patients):
    return [
        Case(f"{patient}-{scan}", [], patient_id=str(patient))
        for patient in range(patients)
        for scan in "ab"
    ]


def count_splits(splits):
    return [[*splits.patients.values()].count(name) for name in ("train", "validation", "test")]


@pytest.mark.parametrize(
    ("patients", "expected"), [(100, [72, 18, 10]), (3, [1, 1, 1]), (2, [2, 0, 0])]
)
def test_splits_have_the_requested_fractions(patients, expected):
    splits = SplitAssignment()
    assert not splits.add_patients(create_cases(patients), SplitSettings(), seed=0)
    assert count_splits(splits) == expected


def test_added_cases_and_a_new_seed_move_no_patient():
    splits = SplitAssignment()
    splits.add_patients(create_cases(30), SplitSettings(), seed=0)
    before = dict(splits.patients)
    splits.add_patients(create_cases(100), SplitSettings(), seed=1)
    assert before.items() <= splits.patients.items()
    assert count_splits(splits) == [72, 18, 10]


def test_a_patient_in_two_splits_is_rejected():
    first, second = create_cases(1)
    first.split, second.split = "train", "test"
    (issue,) = SplitAssignment().add_patients([first, second], SplitSettings(), seed=0)
    assert "already in train" in issue.cause


@pytest.mark.parametrize(
    "options", [{"sites": 3}, {"sites": 3, "dirichlet": 0.1, "target": "Sick"}, {"by": "Maker"}]
)
def test_split_partitions_all_cases_by_patient(tmp_path, options):
    data = write_site(tmp_path / "data", 18)
    rows = [
        f"case-{n:02},p{n // 2},{['GE', 'ge', 'A/B', 'Canon'][n // 2 % 4]},{n // 2 % 2}"
        for n in range(18)
    ]
    (data / "cases.csv").write_text("\n".join(["case_id,patient_id,maker,sick", *rows]))
    split_dataset(data, tmp_path / "out", **options)
    sites = [list_cases(site)[0] for site in (tmp_path / "out").iterdir()]
    assert len(sites) == 3
    assert sum(len({case.patient_key for case in cases}) for cases in sites) == 9
    assert sorted(case.images[0].path.read_bytes() for cases in sites for case in cases) == sorted(
        path.read_bytes() for path in (data / "images").iterdir()
    )
    with pytest.raises(UserError, match="not empty"):
        split_dataset(data, tmp_path / "out", **options)


def test_a_single_image_file_is_not_reported_as_skipped(tmp_path):
    write_site(tmp_path, 1)
    listing = DirectorySource(tmp_path / "images/case-00.nii.gz").list_cases(ANY_DATA)
    assert ([case.id for case in listing.cases], listing.skipped) == (["case-00"], [])
