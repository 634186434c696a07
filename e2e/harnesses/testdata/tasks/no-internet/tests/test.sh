#!/bin/bash
echo 0 >/logs/verifier/reward.txt
set -eux
grep offline /answer.txt
echo 1 >/logs/verifier/reward.txt
