#!/bin/bash
curl -fsS -o /page.txt http://web.test
