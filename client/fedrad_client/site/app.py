"""The site's Flower `ClientApp`: audits each message, dispatches it, and converts errors."""

import logging
from collections.abc import Callable
from pathlib import Path

from flwr.app import Context, Error, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod
from pydantic import ValidationError

from fedrad_client.privacy.audit_log import AuditLog
from fedrad_client.privacy.rejection import RequestRejectedError
from fedrad_client.site.evaluation_handler import EvaluationHandler
from fedrad_client.site.request_handler import RequestHandler
from fedrad_client.site.state import SiteState
from fedrad_client.site.training_handler import TrainingHandler
from fedrad_common.aggregation.increments import apply_increment
from fedrad_common.aggregation.masking import MaskingError
from fedrad_common.aggregation.sums import OutOfRangeError
from fedrad_common.errors import UserError, format_os_error
from fedrad_common.models.directory import Weights
from fedrad_common.protocol.messages import (
    FATAL_REJECTION_CODES,
    MessageType,
    RejectionCode,
    RunSpec,
)
from fedrad_common.protocol.requests import JoinRequest, Request, parse_request, parse_run_spec
from fedrad_common.storage import write_text
from fedrad_common.transport.frames import serialize_to_buffers
from fedrad_common.transport.records import get_arrays, get_model_id

log = logging.getLogger("fedrad")

HandlerFactory = Callable[[RunSpec, UserConfig], TrainingHandler]


def create_rejection(message: Message, code: RejectionCode) -> Message:
    """Return an error reply that has only `code`, because details could identify a patient."""
    return Message(Error(int(code), code.name), reply_to=message)


class _RequestDispatcher:
    """Caches the run's handler and the latest model. Both are restored after a restart."""

    def __init__(self, create_training_handler: HandlerFactory) -> None:
        self._create_training_handler = create_training_handler
        self._handler: RequestHandler | None = None
        self._handler_state_directory = ""  # on Ray, one process serves several sites
        self._models: dict[str, Weights] = {}
        self._last_warning = ""

    def __call__(self, message: Message, context: Context) -> Message:
        state = SiteState(Path(str(context.node_config["state"])))
        audit_log = AuditLog(state.directory)
        kind = MessageType(message.metadata.message_type).stored_name
        try:
            run_spec, request = parse_run_spec(message), parse_request(message)
        except (ValidationError, KeyError) as error:
            audit_log.record_message("in", kind, serialize_to_buffers(message))
            reply = self._reject_request(message, state, _create_parse_error(error))
            fields: dict[str, str | int] = {}
        else:
            fields = {"study": run_spec.study.name, "round": request.round}
            audit_log.record_message("in", kind, serialize_to_buffers(message), **fields)
            try:
                content = self._dispatch_request(message, run_spec, request, context.node_config)
                reply = Message(content, reply_to=message)
            except Exception as error:
                reply = self._reject_request(message, state, error)
        if reply.has_error():
            kind = f"{kind}: {reply.error.reason}"
        audit_log.record_message("out", kind, serialize_to_buffers(reply), **fields)
        return reply

    def _dispatch_request(
        self, message: Message, run_spec: RunSpec, request: Request, config: UserConfig
    ) -> RecordDict:
        handler = self._get_handler(run_spec, request, config)
        handle_request = handler.build_handler_table().get(type(request))
        if handle_request is None:
            raise RequestRejectedError(
                RejectionCode.POLICY,
                f"The server sent a '{request.message_type}' request, which is not allowed in "
                f"{'an evaluation' if run_spec.evaluation else 'a training run'}.",
            )
        if request.requires_model:
            return handle_request(request, self._get_model(message))
        return handle_request(request)

    def _reject_request(self, message: Message, state: SiteState, error: Exception) -> Message:
        code, details = _classify_error(error)
        if code in FATAL_REJECTION_CODES:
            self._handler = None
            write_text(state.error_file, details, private=True)
        elif details != self._last_warning:
            self._last_warning = details
            log.warning(details)
        return create_rejection(message, code)

    def _get_model(self, message: Message) -> Weights:
        """Return the request's model: from the cache, the message, or an increment to the cache."""
        model_id = get_model_id(message)
        if not model_id:
            raise RequestRejectedError(
                RejectionCode.INCOMPATIBLE,
                f"The server sent a '{message.metadata.message_type}' request without a model.",
            )
        if model_id in self._models:
            return self._models[model_id]
        base = self._models.get(get_model_id(message, "base"))
        if "model" in message.content:
            model = get_arrays(message, "model")
        elif base:
            model = apply_increment(base, get_arrays(message, "increment"))
        else:
            raise RequestRejectedError(
                RejectionCode.MODEL_MISSING, "Fetching the model again after a restart."
            )
        self._models = {model_id: model}
        return model

    def _get_handler(
        self, run_spec: RunSpec, request: Request, config: UserConfig
    ) -> RequestHandler:
        """Return the cached handler if the run is unchanged, apart from getting its first plan."""
        state_directory = str(config["state"])
        handler = self._handler if self._handler_state_directory == state_directory else None
        is_join = isinstance(request, JoinRequest)
        if handler and not handler.run_spec.plan and (run_spec.plan or not is_join):
            handler.run_spec.plan = run_spec.plan
        elif not (run_spec.plan or run_spec.evaluation):
            handler = None  # until there is a plan, each join reads the data again
        if not handler or handler.run_spec != run_spec:
            if run_spec.evaluation:
                handler = EvaluationHandler(run_spec, config)
            else:
                handler = self._create_training_handler(run_spec, config)
            self._handler = handler
            self._handler_state_directory = state_directory
        return handler


def _create_parse_error(error: ValidationError | KeyError) -> RequestRejectedError:
    if isinstance(error, ValidationError):
        cause = error.errors()[0]["msg"]
    else:
        cause = f"the request has no record {error}"
    return RequestRejectedError(
        RejectionCode.INCOMPATIBLE,
        f"This site cannot run the study ({cause}). "
        "Install the same fedrad and plug-ins as the server.",
    )


def _classify_error(error: Exception) -> tuple[RejectionCode, str]:
    """Return the code for the server, and the details for the site's operator."""
    match error:
        case RequestRejectedError():
            return error.code, str(error)
        case OutOfRangeError():
            return RejectionCode.OUT_OF_RANGE, f"Training diverged: {error} is out of range."
        case MaskingError():
            details = f"The server's request is not safe: {error}. Tell the coordinator."
            return RejectionCode.POLICY, details
        case UserError():
            return RejectionCode.DATA, str(error)
        case OSError():
            return RejectionCode.FAILED, format_os_error(error)
    log.error("Unexpected error", exc_info=error)
    return RejectionCode.FAILED, f"The site failed: {type(error).__name__}: {error}"


def create_app(
    create_training_handler: HandlerFactory = TrainingHandler, mods: list[Mod] | None = None
) -> ClientApp:
    """Create a `ClientApp` that handles every `MessageType`, with its own caches."""
    app = ClientApp(mods=mods)
    dispatcher = _RequestDispatcher(create_training_handler)
    for message_type in MessageType:
        category, action = message_type.split(".")
        getattr(app, category)(action)(dispatcher)
    return app


app = create_app()
