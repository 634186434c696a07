#!/bin/bash
echo 0 >/logs/verifier/reward.txt
set -eux
[ "$PWD $(id -un)" = "/srv/app solver" ]
[ "$(cat greeting.txt)" = "hello, Ada" ]
[ ! -e /left-in-the-first-stage ]
[ "$(ls /context)" = entrypoint.sh ]
[ "$(cat /tmp/entrypoint-saw)" = "Ada sh -c sleep infinity" ]
[ "$(df --output=size --block-size=1M / | tail -n 1)" -gt 19000 ]
echo 1 >/logs/verifier/reward.txt
