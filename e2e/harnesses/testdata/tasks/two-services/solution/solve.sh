#!/bin/bash
wget -O price.txt http://shop:8080/price.txt
