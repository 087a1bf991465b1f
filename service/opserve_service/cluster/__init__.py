"""Workers on a Ray cluster. Only `--ray` loads these modules, which import Ray."""
