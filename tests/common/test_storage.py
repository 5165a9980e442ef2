"""Atomic writes, and migration of versioned files."""

import json
from typing import ClassVar

import pytest
from pydantic import BaseModel, ValidationError

from fedrad_common.errors import UserError
from fedrad_common.storage import Migrations, VersionedModel, add_fields, write_atomically


def convert_minutes_to_seconds(fields):
    migrated = dict(fields)
    migrated["timeout_s"] = 60 * migrated.pop("timeout_minutes")
    return migrated


class Settings(VersionedModel):
    migrations: ClassVar[Migrations] = {
        1: add_fields(timeout_minutes=2),
        2: convert_minutes_to_seconds,
    }

    version: int = 3
    timeout_s: int = 5


class Container(BaseModel):
    settings: Settings


@pytest.mark.parametrize(
    ("fields", "expected_timeout_s"),
    [
        ({"version": 1}, 120),
        ({"version": 1, "timeout_minutes": 3}, 180),
        ({"version": 2, "timeout_minutes": 1}, 60),
        ({"version": 3, "timeout_s": 7}, 7),
    ],
)
def test_migrations_run_in_order_for_files_and_nested_models(tmp_path, fields, expected_timeout_s):
    path = tmp_path / "settings.json"
    path.write_text(json.dumps(fields))
    expected = Settings(timeout_s=expected_timeout_s)
    assert Settings.load(path) == expected
    assert Container.model_validate_json(json.dumps({"settings": fields})).settings == expected
    assert json.loads(path.read_text()) == fields


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('{"version": 4}', "newer fedrad"),
        ('{"version": 0}', "is damaged"),
        ('{"version": 1.5}', "is damaged"),
        ('{"version": "1"}', "is damaged"),
        ('{"version": 2}', "is damaged"),
        ("{}", "is damaged"),
        ("[]", "is damaged"),
    ],
)
def test_invalid_file_raises_user_error(tmp_path, text, expected_message):
    (tmp_path / "settings.json").write_text(text)
    with pytest.raises(UserError, match=expected_message):
        Settings.load(tmp_path / "settings.json")


def test_nested_model_from_a_newer_release_is_rejected():
    with pytest.raises(ValidationError, match="format version 4"):
        Container.model_validate({"settings": {"version": 4}})


def test_missing_migration_fails_at_class_definition():
    with pytest.raises(TypeError, match=r"must have the keys \[1\]"):

        class Incomplete(VersionedModel):
            version: int = 2


def test_failed_write_keeps_the_old_file_and_removes_the_temporary_file(tmp_path):
    path = tmp_path / "file.txt"
    path.write_text("old")
    with pytest.raises(RuntimeError), write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        raise RuntimeError
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
