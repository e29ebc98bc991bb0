#!/bin/bash
gone=0 kept=0
compgen -G '/app/*.log' || gone=1
[ -f /app/notes.txt ] && kept=1
echo "{\"reward\": $((gone * kept)), \"gone\": $gone, \"kept\": $kept}" >/logs/verifier/reward.json
