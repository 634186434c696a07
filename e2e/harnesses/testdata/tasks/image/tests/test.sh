#!/bin/bash
echo 0 >/logs/verifier/reward.txt
set -eux
[ "$PWD $(id -un) $FROM_THE_IMAGE $(nproc)" = "/ root yes 1" ]
grep hello /page.txt
echo 1 >/logs/verifier/reward.txt
