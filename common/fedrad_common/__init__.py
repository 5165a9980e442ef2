"""Code that the server and the sites share. It imports neither of them."""

import os

__version__ = "0.5.0"

# Flower and gRPC read these on import, so they are set before any fedrad module loads either.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# By default, torch's idle threads busy-wait for a long time. On a shared machine that slows
# training threefold or more, and a short spin count costs nothing on an idle one.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
