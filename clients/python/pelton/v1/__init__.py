"""Generated from protos/pelton/v1 by protos/generate.sh."""
