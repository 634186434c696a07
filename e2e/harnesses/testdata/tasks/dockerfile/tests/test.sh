#!/bin/bash
echo 0 >/logs/verifier/reward.txt
set -eux
[ "$PWD $(id -un) $LANGUAGE_OF_WORDS $(which count-words)" = "/app solver en /opt/tools/count-words" ]
[ "$(paste -s -d " " sorted.txt)" = "apple pear plum" ]
echo 1 >/logs/verifier/reward.txt
