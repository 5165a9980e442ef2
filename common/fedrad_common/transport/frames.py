"""A Flower message as a stream of small frames, so that gRPC does not limit the model's size."""

from collections.abc import Iterable, Iterator

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from fedrad_common.transport import flower
from fedrad_common.transport.federation_pb2 import Frame, Header
from fedrad_common.transport.records import get_records

PROTOCOL = 5  # the server and its sites must have the same value
CHUNK_BYTES = 1 << 20

# Keepalive pings detect dead connections, and stop firewalls from closing one that is idle while
# a site trains.
CHANNEL_OPTIONS = [
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]


def get_payload_size(message: Message) -> int:
    """Return the size of a message's arrays and strings, which is nearly all of its bytes."""
    array_bytes = sum(len(array.data) for array in _list_arrays(message))
    string_bytes = sum(
        len(value)
        for record in get_records(message, ConfigRecord).values()
        for value in record.values()
        if isinstance(value, str)
    )
    return array_bytes + string_bytes


def serialize_to_buffers(message: Message) -> list[bytes]:
    """Return the serialised message without its array data, followed by each array's data."""
    envelope = message
    if message.has_content():
        content = RecordDict(dict(message.content))
        for name, record in get_records(message, ArrayRecord).items():
            content[name] = ArrayRecord({key: _strip_data(array) for key, array in record.items()})
        envelope = flower.replace_content(message, content)
    return [flower.serialize_message(envelope), *(array.data for array in _list_arrays(message))]


def encode_frames(message: Message) -> Iterator[Frame]:
    """Yield a header frame, followed by the array data in chunks of at most `CHUNK_BYTES`."""
    envelope, *buffers = serialize_to_buffers(message)
    yield Frame(header=Header(envelope=envelope, array_bytes=map(len, buffers)))
    full_chunk_count, remainder = divmod(sum(map(len, buffers)), CHUNK_BYTES)
    chunk_sizes = [CHUNK_BYTES] * full_chunk_count
    if remainder:
        chunk_sizes.append(remainder)
    for chunk in rechunk_bytes(buffers, chunk_sizes):
        yield Frame(chunk=chunk)


def decode_frames(frames: Iterable[Frame]) -> Iterator[Message]:
    """Yield each message in a stream of frames. Raises `EOFError` if the last is truncated."""
    frames = iter(frames)
    for first in frames:
        chunks = (frame.chunk for frame in frames)
        yield assemble_message(first.header, rechunk_bytes(chunks, first.header.array_bytes))


def assemble_message(header: Header, array_data: Iterable[bytes]) -> Message:
    """Build a message from its header and one buffer per array."""
    message = flower.deserialize_message(header.envelope)
    for array, data in zip(_list_arrays(message), array_data, strict=True):
        array.data = data
    return message


def rechunk_bytes(chunks: Iterable[bytes], sizes: Iterable[int]) -> Iterator[bytes]:
    """Yield the bytes of `chunks` in buffers of the given sizes.

    Each byte is copied once, and no chunk is read ahead. Raises `EOFError` if `chunks` ends early.
    """
    chunks = iter(chunks)
    remainder = memoryview(b"")
    for size in sizes:
        views = []
        while size > len(remainder):
            views.append(remainder)
            size -= len(remainder)
            chunk = next(chunks, None)
            if chunk is None:
                raise EOFError("the message is truncated")
            remainder = memoryview(chunk)
        yield b"".join([*views, remainder[:size]])
        remainder = remainder[size:]


def _list_arrays(message: Message) -> list[Array]:
    records = get_records(message, ArrayRecord)
    return [array for name in sorted(records) for array in records[name].values()]


def _strip_data(array: Array) -> Array:
    return Array(array.dtype, tuple(array.shape), array.stype, b"")
