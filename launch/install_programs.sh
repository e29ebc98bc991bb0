#!/usr/bin/env bash
# Installs the programs that are missing, with the system's package manager.
# Usage: install_programs.sh [PROGRAM:PACKAGE ...]     (default: what training needs)
set -euo pipefail
[ $# -gt 0 ] || set -- git:git rg:ripgrep bwrap:bubblewrap

missing=()
for pair in "$@"; do
  command -v "${pair%%:*}" >/dev/null || missing+=("${pair#*:}")
done
[ ${#missing[@]} -gt 0 ] || exit 0

give_up() {
  echo "$1 Install ${missing[*]} yourself; without root: conda install -c conda-forge ${missing[*]}" >&2
  exit 1
}
as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; elif command -v sudo >/dev/null; then sudo "$@"; else give_up "There is no sudo."; fi
}

echo "Installing ${missing[*]}"
if command -v apt-get >/dev/null; then
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
elif command -v dnf >/dev/null; then
  as_root dnf install -y "${missing[@]}"
elif command -v pacman >/dev/null; then
  as_root pacman -S --noconfirm "${missing[@]}"
elif command -v zypper >/dev/null; then
  as_root zypper install -y "${missing[@]}"
else
  give_up "No known package manager was found."
fi
