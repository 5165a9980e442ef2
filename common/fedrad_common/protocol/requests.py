"""One request model for each operation of a site.

Every aggregate leaves a site in three exchanges. A `ComputeRequest` makes the site compute a result
and hold it, a `CollectRequest` fetches it, and an `UnmaskRequest` fetches the shares that unmask
the total.
"""

from typing import Annotated, ClassVar

from flwr.app import ArrayRecord, Message, RecordDict
from pydantic import BaseModel, ConfigDict, Field

from fedrad_common.aggregation.masking import MaskOffer
from fedrad_common.aggregation.updates import FixedPointEncoding
from fedrad_common.metrics.calibration import Calibration
from fedrad_common.protocol.messages import AggregationGroup, MessageType, RunSpec
from fedrad_common.transport.records import create_content, encode_json_record, parse_body


class Request(BaseModel):
    """The base class of requests. The message also carries the `RunSpec`, in its own record."""

    model_config = ConfigDict(extra="forbid")

    message_type: ClassVar[MessageType]
    requires_model: ClassVar[bool] = False  # the message carries or names a set of arrays

    round: Annotated[int, Field(ge=0)] = 0


class JoinRequest(Request):
    """Read the cases and return a `JoinResponse`. If the run has a plan, preprocess them too."""

    message_type = MessageType.JOIN


class ComputeRequest(Request):
    """The base class of requests that compute an aggregate and return a `ComputeResponse`."""

    group: AggregationGroup | None = None  # None: the result will not be collected


class FingerprintRequest(ComputeRequest):
    """Compute the fingerprint of the planning split."""

    message_type = MessageType.FINGERPRINT


class TrainRequest(ComputeRequest):
    """Train one round from the shared model."""

    message_type = MessageType.TRAIN
    requires_model = True

    trainer_count: Annotated[int, Field(ge=1)] = 1  # the sites that train in this round
    encoding: FixedPointEncoding | None = None  # a proposal; `CollectRequest` has the final one


class ValidateRequest(ComputeRequest):
    """Score the model of a round on the validation split."""

    message_type = MessageType.VALIDATE
    requires_model = True


class CalibrateRequest(ComputeRequest):
    """Compute the calibration sums of the best model on the validation split."""

    message_type = MessageType.CALIBRATE
    requires_model = True


class FinalTestRequest(ComputeRequest):
    """Score the best model on the test split, and store it with the results at the site."""

    message_type = MessageType.TEST
    requires_model = True

    calibration: Calibration | None = None


class TotalsRequest(ComputeRequest):
    """Compute the totals of the stored test results, by method and subgroup."""

    message_type = MessageType.TOTALS


class MomentsRequest(ComputeRequest):
    """Compute the test results' moments about the pooled totals, which are sent as the model."""

    message_type = MessageType.MOMENTS
    requires_model = True


class CollectRequest(Request):
    """Return the held result in the array record `values`, encoded and masked for `group`."""

    message_type = MessageType.COLLECT

    group: AggregationGroup
    offers: dict[str, MaskOffer] = {}
    encoding: FixedPointEncoding | None = None  # required if the result has a model update
    weight: Annotated[float, Field(gt=0, le=1)] = 1  # of the site's update in the mean


class UnmaskRequest(Request):
    """Return an `UnmaskResponse` for the total of `survivors`, the sites whose values arrived."""

    message_type = MessageType.UNMASK

    group: AggregationGroup
    offers: dict[str, MaskOffer]
    survivors: list[str]


class ReleaseRequest(Request):
    """Return the generated images that the strategy discloses, in the array record `images`."""

    message_type = MessageType.RELEASE


class EvaluateModelRequest(Request):
    """Test one of an evaluation's models and store the results. The response is empty."""

    message_type = MessageType.EVALUATE_MODEL
    requires_model = True

    model_index: Annotated[int, Field(ge=0)]  # in `EvaluationSpec.models`


class FinishRequest(Request):
    """End the run, and return a `FinishResponse`."""

    message_type = MessageType.FINISH

    has_more_runs: bool = False  # the run is part of a comparison that continues


REQUEST_TYPES: dict[MessageType, type[Request]] = {
    request_type.message_type: request_type
    for request_type in (
        JoinRequest,
        FingerprintRequest,
        TrainRequest,
        ValidateRequest,
        CalibrateRequest,
        FinalTestRequest,
        TotalsRequest,
        MomentsRequest,
        CollectRequest,
        UnmaskRequest,
        ReleaseRequest,
        EvaluateModelRequest,
        FinishRequest,
    )
}


def create_request_content(
    run_spec: RunSpec, request: Request, model: ArrayRecord | None = None
) -> RecordDict:
    """Return the content of a message of type `request.message_type`."""
    content = create_content(request)
    content["run_spec"] = encode_json_record(run_spec)
    if model is not None:
        content["model"] = model
    return content


def parse_request(message: Message) -> Request:
    """Parse the request for the message's type. Raises `KeyError` or `ValidationError`."""
    return parse_body(message, REQUEST_TYPES[MessageType(message.metadata.message_type)])


def parse_run_spec(message: Message) -> RunSpec:
    """Parse a request's run specification. Raises `KeyError` or `ValidationError`."""
    return parse_body(message, RunSpec, "run_spec")
