#!/bin/bash
echo 0 >/logs/verifier/reward.txt
set -eux
[ "$(cat /app/price.txt)" = "$PRICE" ]
if timeout 3 wget -O - http://198.51.100.10; then exit; fi
echo 1 >/logs/verifier/reward.txt
