#!/bin/bash
if cmp /tests/expected /app/sorted; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
