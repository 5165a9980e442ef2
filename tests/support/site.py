"""A real site app that receives its requests directly, without a server."""

from flwr.app import Message

from fedrad_client.privacy.identity import Identity
from fedrad_client.site.app import create_app
from fedrad_client.site.state import SiteState
from fedrad_common.models.directory import build_network
from fedrad_common.networks.weights import get_weights
from fedrad_common.protocol.messages import AggregationGroup, MessageType, RunSpec
from fedrad_common.protocol.requests import REQUEST_TYPES, create_request_content
from fedrad_common.transport import flower
from fedrad_common.transport.keys import generate_key_pem, load_key
from fedrad_common.transport.records import (
    encode_array_record,
    get_arrays,
    set_model_id,
)
from fedrad_server.membership.authority import CertificateAuthority
from tests.support import scans
from tests.support.plans import create_profile, create_test_plan


class SiteHarness:
    """Site `a`, with generated segmentation cases and a permissive policy."""

    def __init__(self, directory, case_count=4, prefix="case", **policy):
        self.data_directory = scans.write_site(directory / "data", case_count, prefix=prefix)
        self.state = SiteState(directory / "state")
        self.state.approve_studies(["tiny", "other"])
        self.set_policy(**policy)
        key_pem, authority = generate_key_pem(), CertificateAuthority.create()
        Identity(
            invitation_pem="",
            key_pem=key_pem,
            certificate_pem=authority.issue_client_certificate("a", load_key(key_pem).public_key()),
            authority_pem=authority.certificate_pem,
        ).save(self.state.identity_file)
        config = {"site": "a", "state": str(self.state.directory), "data": str(self.data_directory)}
        self.context = flower.create_context(node_config=config)
        self.restart()
        self.assign_run()

    def set_policy(self, **policy):
        policy = {"require_masking": False, "min_patients": 1} | policy
        self.state.settings_file.write_text(f"policy: {policy}")

    def restart(self):
        """Discard the site's in-memory state."""
        self.app = create_app()

    def assign_run(self, run_id="0" * 16, **settings):
        """Use a new run, with `settings` applied to the study, for subsequent requests."""
        study = scans.create_study(sites=["a"], **settings)
        plan = create_test_plan(create_profile((20, 18, 16), (1, 1, 1.5)), **settings)
        self.run_spec = RunSpec(
            run_id=run_id, study=study, versions=study.entry_versions, plan=plan
        )
        self.weights = get_weights(build_network(study, plan))

    def send_request(self, message_type, model_id="first", **fields):
        """Send a request for the current run, and return the reply message."""
        request = REQUEST_TYPES[message_type](**fields)
        content = create_request_content(self.run_spec, request)
        if request.requires_model:
            content["model"] = encode_array_record(self.weights.items())
            set_model_id(content, f"{self.run_spec.run_id} {model_id}")
        return self.app(Message(content, 1, message_type), self.context)

    def collect_values(self, message_type, round_number=0, model_id="first"):
        """Send a compute request and a collect request, and return the collected arrays."""
        fields = {"round": round_number, "group": AggregationGroup(id="0" * 16, step=message_type)}
        reply = self.send_request(message_type, model_id, **fields)
        assert reply.has_content(), self.last_error
        reply = self.send_request(
            MessageType.COLLECT, encoding={"bits": 32, "range": 4096}, **fields
        )
        return get_arrays(reply, "values")

    @property
    def last_error(self):
        return self.state.error_file.read_text()
