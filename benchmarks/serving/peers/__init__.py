"""The servers that gatedffn is compared with. Each module here runs in the peers' environment."""
