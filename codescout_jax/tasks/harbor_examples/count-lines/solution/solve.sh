#!/bin/bash
wc -l <words.txt >n
