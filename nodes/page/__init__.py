"""What the server does for the scripts in `web/`."""
