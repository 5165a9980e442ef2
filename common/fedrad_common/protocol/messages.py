"""Message types, rejection codes, responses, and the models that several requests share."""

from enum import IntEnum, StrEnum
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from fedrad_common.aggregation.masking import MaskOffer, SecretShareHex
from fedrad_common.config.study import MAX_SITES, Study
from fedrad_common.metrics.calibration import Calibration
from fedrad_common.planning.plan import Capacity, Plan
from fedrad_common.privacy.accounting import GaussianSteps
from fedrad_common.protocol.peers import Peer
from fedrad_common.settings_file import Name
from fedrad_common.statistics.design import MAX_RUNS, ComparisonDesign, Token

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
Count = Annotated[int, Field(ge=0, le=10**7)]
PrivacyHistory = Annotated[list[GaussianSteps], Field(max_length=16)]


class MessageType(StrEnum):
    """The Flower message type of each operation, and its name in stored files.

    Members may be renamed, but both strings are persisted and must never change. The value is in
    journals and is an input of the masks' context. `stored_name` is the `kind` in audit logs, and
    names the journal files and the site's files that prevent a second unmasking.
    """

    stored_name: str

    def __new__(cls, value: str, stored_name: str = "") -> MessageType:
        member = str.__new__(cls, value)
        member._value_ = value
        member.stored_name = stored_name
        return member

    JOIN = "query.join", "join"
    FINGERPRINT = "query.fingerprint", "fingerprint"
    RELEASE = "query.release", "release"
    TRAIN = "train.round", "train"
    VALIDATE = "evaluate.validation", "validate"
    CALIBRATE = "evaluate.calibration", "calibrate"
    TEST = "evaluate.test", "test"
    EVALUATE_MODEL = "evaluate.model", "evaluate"
    TOTALS = "evaluate.tally", "tally"
    MOMENTS = "evaluate.spread", "spread"
    COLLECT = "query.collect", "collect"
    UNMASK = "query.unmask", "unmask"
    FINISH = "query.finish", "finish"


# On Flower's own runtimes, these two message types replace enrolment.
INTRODUCE, CERTIFY = "query.introduce", "query.certify"


class RejectionCode(IntEnum):
    """Why a site rejected a request. Only the code is sent; the details stay in the site's log."""

    DATA = 101
    INCOMPATIBLE = 102
    NOT_APPROVED = 103
    POLICY = 104
    MODEL_MISSING = 105
    OUT_OF_RANGE = 106
    FAILED = 107
    VALUES_LOST = 108  # the site restarted after it computed the result
    KEY_LOST = 109  # the site has a new state directory
    ALREADY_SUMMED = 110
    BUDGET = 111
    UNSUITABLE = 112  # the network is incompatible with differential privacy


# After these the site exits, and its operator has to fix the cause and restart it.
FATAL_REJECTION_CODES = {
    RejectionCode.DATA,
    RejectionCode.INCOMPATIBLE,
    RejectionCode.POLICY,
    RejectionCode.FAILED,
    RejectionCode.BUDGET,
    RejectionCode.UNSUITABLE,
}


class CandidateModel(BaseModel):
    """A finished model in an evaluation, without its weights."""

    study: Study
    plan: Plan
    round: int
    calibration: Calibration | None = None


class EvaluationSpec(BaseModel):
    """An evaluation of several methods on the same patients, without training."""

    design: ComparisonDesign
    # The design's runs whose models are sent. For any other run, the site has stored the results.
    models: Annotated[dict[Token, CandidateModel], Field(max_length=MAX_RUNS)] = {}


class RunSpec(BaseModel):
    """The run that a request belongs to.

    It is sent with every request, so a site that has just restarted can handle any of them.
    """

    run_id: Token
    study: Study
    versions: dict[str, int]  # of the study's task, network and strategy on the server
    plan: Plan | None = None
    evaluation: EvaluationSpec | None = None

    @property
    def design(self) -> ComparisonDesign:
        """The methods that the run's statistics compare."""
        if self.evaluation:
            return self.evaluation.design
        return ComparisonDesign.from_run(self.study, self.run_id)


class AggregationGroup(BaseModel):
    """The sites whose results are added into one total. Without `peers`, it is not masked."""

    id: Token
    step: MessageType  # of the request that computes the results
    peers: Annotated[dict[str, Peer], Field(max_length=MAX_SITES)] = {}
    threshold: int = 1  # the number of survivors required to unmask the total


class SiteMetadata(BaseModel):
    """What a site reports about itself when it joins. The server stores it with the run."""

    cases: dict[Split, Count]
    patients: dict[Split, Count]
    min_patients: Count
    min_sites: Count = 2
    channels: Count
    positive_patients: Count | None = None  # in the training split; sent only with `dirichlet`
    capacity: Capacity
    device_name: Annotated[str, Field(max_length=200)]


class JoinResponse(BaseModel):
    """A site's metadata, its signed masking key, and the DP steps that the run has spent."""

    metadata: SiteMetadata
    peer: Peer
    spent: PrivacyHistory = []


class ComputeResponse(BaseModel):
    """Confirms that a result is ready for collection. `offer` is present in a masked group."""

    offer: MaskOffer | None = None
    fits_encoding: bool = True  # the update is within the range of the proposed encoding
    spent: PrivacyHistory = []


class UnmaskResponse(BaseModel):
    """One secret share for each site that made an offer."""

    shares: dict[str, SecretShareHex]


class FinishResponse(BaseModel):
    """Echoes the request, so that the site's connection loop can tell whether to exit."""

    has_more_runs: bool = False


class IntroduceResponse(BaseModel):
    """A Flower node's site name and DER public key in hexadecimal."""

    site: Name
    public_key: Annotated[str, Field(max_length=1000)]


class CertifyRequest(BaseModel):
    """The certificate that the server issues to a Flower node, and its authority's."""

    pem: str
    authority_pem: str
