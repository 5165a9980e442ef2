from fedrad_client.site.flower_app import app

__all__ = ["app"]
