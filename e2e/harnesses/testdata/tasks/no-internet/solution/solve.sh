#!/bin/bash
curl -fsS --connect-timeout 3 http://198.51.100.10 || echo offline >/answer.txt
