"""The wire protocol: the schemas, headers and codecs that the service and the SDK share."""
