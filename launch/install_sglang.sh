#!/usr/bin/env bash
# Installs SGLang in an environment of its own, since it pins versions that the trainer should not have to share.
#
#   launch/install_sglang.sh [gpu|cpu] [--dry-run]
#
#   gpu        for NVIDIA GPUs (the default)
#   cpu        for tests only: SGLang's own code on a plain CPU, a set-up that its makers do not support
#   --dry-run  resolve the packages, and install nothing
#
# SGLANG_VENV (default: .venv-sglang in the checkout), SGLANG_VERSION and PYTHON override the defaults.
# Running it again does nothing, unless this script or one of those has changed.
set -euo pipefail

route=gpu dry_run=
for argument in "$@"; do
  case $argument in
    gpu | cpu) route=$argument ;;
    --dry-run) dry_run=--dry-run ;;
    *) echo "Unknown argument '$argument'. Usage: $0 [gpu|cpu] [--dry-run]" >&2 && exit 2 ;;
  esac
done

# The full dependency set of 1.0.1 does not resolve, so GPUs get the release before it.
if [[ $route == gpu ]]; then version=${SGLANG_VERSION:-0.5.23}; else version=${SGLANG_VERSION:-1.0.1}; fi
venv=${SGLANG_VENV:-$(cd "$(dirname "$0")/.." && pwd)/.venv-sglang}
if [[ -n $dry_run ]]; then
  venv=$(mktemp -d)
  trap 'rm -rf "$venv"' EXIT
fi

receipt=$venv/codescout-receipt
wanted="$route $version $(cksum <"$0")"
if [[ -f $receipt && $(<"$receipt") == "$wanted" ]]; then
  echo "SGLang $version ($route) is already in $venv"
  exit
fi
if [[ -f $receipt && $(<"$receipt") != "$route "* ]]; then
  echo "$venv holds another route than '$route'. Remove it, or set SGLANG_VENV to another folder." >&2
  exit 1
fi

"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install --quiet --disable-pip-version-check uv
install() { "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" $dry_run "$@"; }

if [[ $route == gpu ]]; then
  install --prerelease=allow "sglang==$version"
else
  # Through pip, which honours a CPU build of torch where one is configured.
  "$venv/bin/pip" install --quiet --disable-pip-version-check --no-compile $dry_run torch==2.13.0
  # SGLang's own list would bring in CUDA. These are the packages that a text model imports.
  install --no-deps "sglang==$version" torchvision==0.28.0
  install aiohttp blake3 compressed-tensors==0.18.0 dill einops fastapi gguf ipython jsonschema 'meteorjson<4' msgspec \
    openai==2.8.0 openai-harmony==0.0.4 orjson partial_json_parser pillow psutil pybase64 python-multipart pyzmq \
    requests sentencepiece setproctitle soundfile tiktoken transformers==5.19.0 triton==3.9.0 uvicorn uvloop \
    xgrammar==0.2.9 zstandard

  # Two imports that fail without CUDA, of things that a text model on a CPU never calls.
  packages=$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')
  printf '%s\n' "import sys, types; sys.modules.setdefault('torchvision._meta_registrations', types.ModuleType('unused'))" \
    >"$packages/codescout_without_cuda.pth"
  mkdir -p "$packages/vllm"
  : >"$packages/vllm/__init__.py"
  printf '%s\n' "rotary_embedding = None" >"$packages/vllm/_custom_ops.py"
fi

if [[ -n $dry_run ]]; then
  echo "SGLang $version ($route) resolves"
else
  echo "$wanted" >"$receipt"
  echo "SGLang $version ($route) is in $venv"
fi
