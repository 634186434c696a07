#!/bin/sh
echo "$VISITOR $*" >/tmp/entrypoint-saw
exec "$@"
