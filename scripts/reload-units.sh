#!/bin/sh
# The Debian package runs this after it is installed or removed. It restarts nothing, since a restart
# of the storage server pauses every sandbox on the host.
set -e
if [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
fi
