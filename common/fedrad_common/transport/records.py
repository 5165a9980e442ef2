"""NumPy arrays and typed bodies inside Flower's records."""

from collections.abc import Iterable
from io import BytesIO
from typing import Literal

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from numpy.lib import format as npy
from pydantic import BaseModel


def get_records[R: (ArrayRecord, ConfigRecord)](
    message: Message, record_type: type[R]
) -> dict[str, R]:
    """Return a message's records of one type, by name.

    Flower's `array_records` and `config_records` views create reference cycles, which would keep
    each model in memory until the garbage collector runs.
    """
    content = message.content.items() if message.has_content() else ()
    return {name: record for name, record in content if isinstance(record, record_type)}


def encode_array_record(arrays: Iterable[tuple[str, np.ndarray]]) -> ArrayRecord:
    """Encode named arrays as `Array(ndarray)` does, with one copy of the data instead of three."""
    record = ArrayRecord()
    for name, array in arrays:
        array = np.asarray(array, order="C")
        header = BytesIO()
        npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(array))
        data = b"".join([header.getvalue(), array.reshape(-1).data])
        record[name] = Array(str(array.dtype), array.shape, "numpy.ndarray", data)
    return record


def decode_array_record(record: ArrayRecord) -> dict[str, np.ndarray]:
    """Return read-only views of the record's arrays. Raises `ValueError` for malformed data."""
    arrays = {}
    for name, array in record.items():
        file = BytesIO(array.data)
        npy.read_magic(file)
        shape, fortran_order, dtype = npy.read_array_header_1_0(file)
        values = np.frombuffer(array.data, dtype, offset=file.tell())
        arrays[name] = values.reshape(shape, order="F" if fortran_order else "C")
    return arrays


def encode_json_record(body: BaseModel) -> ConfigRecord:
    """Return a record that holds `body` as JSON."""
    return ConfigRecord({"json": body.model_dump_json()})


def create_content(body: BaseModel, **arrays: ArrayRecord) -> RecordDict:
    """Return message content with `body` in the record `body`, and the named array records."""
    return RecordDict({"body": encode_json_record(body), **arrays})


def parse_body[B: BaseModel](message: Message, body_type: type[B], record_name: str = "body") -> B:
    """Parse a JSON record. Raises `KeyError` if it is absent, or `ValidationError`."""
    record = get_records(message, ConfigRecord)[record_name]
    return body_type.model_validate_json(str(record["json"]))


def get_arrays(message: Message, record_name: str) -> dict[str, np.ndarray]:
    """Return read-only views of an array record. Raises `KeyError` if it is absent."""
    return decode_array_record(get_records(message, ArrayRecord)[record_name])


def get_model_id(message: Message, key: Literal["id", "base"] = "id") -> str:
    """Return the ID of a request's model, or an empty string if it has none.

    The message need not carry that model. With `key="base"`, return the ID of the model to which
    the message's increment applies.
    """
    record = get_records(message, ConfigRecord).get("model_id")
    return str(record[key]) if record else ""


def set_model_id(content: RecordDict, model_id: str, base_id: str = "") -> None:
    """Store the IDs that `get_model_id` returns."""
    content["model_id"] = ConfigRecord({"id": model_id, "base": base_id})
