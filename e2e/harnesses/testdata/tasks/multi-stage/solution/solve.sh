#!/bin/bash
greet >greeting.txt
