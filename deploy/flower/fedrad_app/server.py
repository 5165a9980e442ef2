from fedrad_server.flower_app import app

__all__ = ["app"]
