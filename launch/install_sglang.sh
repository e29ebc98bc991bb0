#!/usr/bin/env bash
# Installs SGLang in an environment of its own, since it pins versions that the trainer should not have to share.
#
#   launch/install_sglang.sh [gpu|cpu] [--dry-run]
#
#   gpu        for NVIDIA GPUs (the default): the versions in sglang-gpu.txt, and the compilers that SGLang runs
#   cpu        for tests only: SGLang's own code on a plain CPU, a set-up that its makers do not support
#   --dry-run  resolve the packages, and install nothing
#
# SGLANG_VENV (default: .venv-sglang in the checkout), SGLANG_VERSION and PYTHON override the defaults.
# Running it again does nothing, unless this script, its pins or one of those has changed.
set -euo pipefail

route=gpu dry_run=
for argument in "$@"; do
  case $argument in
    gpu | cpu) route=$argument ;;
    --dry-run) dry_run=--dry-run ;;
    *) echo "Unknown argument '$argument'. Usage: $0 [gpu|cpu] [--dry-run]" >&2 && exit 2 ;;
  esac
done

here=$(cd "$(dirname "$0")" && pwd)
pinned=$(sed -n 's/^sglang==//p' "$here/sglang-gpu.in")
if [[ $route == gpu ]]; then version=${SGLANG_VERSION:-$pinned}; else version=${SGLANG_VERSION:-1.0.1}; fi
venv=${SGLANG_VENV:-$(dirname "$here")/.venv-sglang}
if [[ -n $dry_run ]]; then
  venv=$(mktemp -d)
  trap 'rm -rf "$venv"' EXIT
fi

site_packages() { "$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }

# SGLang's builds expect a toolkit as NVIDIA's installer lays it out. The trainer names this one in CUDA_HOME.
lay_out_toolkit() {
  local toolkit driver
  toolkit=$(site_packages)/nvidia/cu13
  ln -sfn lib "$toolkit/lib64"
  ln -sfn libcudart.so.13 "$toolkit/lib/libcudart.so"
  ln -sfnr "$toolkit" "$venv/cuda"
  # A container often has the driver's library under its versioned name alone.
  driver=$(PATH=$PATH:/sbin ldconfig -p | awk '$1 == "libcuda.so.1" && /64/ && !found++ {print $NF}')
  if [[ -n $driver ]]; then
    mkdir -p "$toolkit/lib/stubs"
    ln -sfn "$driver" "$toolkit/lib/stubs/libcuda.so"
  fi
}

# Qwen3.5's kernels are Triton's, whose interpreter runs them on a CPU. This removes their questions to a GPU and
# their refusal of float32, and bridges what the interpreter lacks. It changes no arithmetic.
interpret_delta_nets() {
  local fla triton
  fla=$(site_packages)/sglang/kernels/ops/attention/fla
  triton=$(site_packages)/triton/runtime
  [[ -d $fla ]] || return 0  # Older releases keep them elsewhere, and can't run Qwen3.5 here.
  sed -i 's/mask\.data\([,)]\)/mask.data.astype(bool)\1/' "$triton/interpreter.py"
  sed -i 's/if len(self.configs) > 1:/if False:/' "$triton/autotuner.py"
  sed -i 's/assert q.dtype != torch.float32,/assert True,/' "$fla/chunk.py"
  sed -i 's/ctx = custom_device_ctx(tensor.device.index)/ctx = contextlib.nullcontext()/' "$fla/utils.py"
  sed -i 's/^    props = torch.cuda.get_device_properties(device)/    return 1/' "$fla/layernorm_gated.py"
  sed -i -E 's/^    (exp2?|log2?) = (tl\..*)/    \1 = lambda x: \2(x)/' "$fla/op.py"
  sed -i 's/\bi_t\.to(tl\.int64)/i_t/g' "$fla/chunk_delta_h.py"
}

receipt=$venv/codescout-receipt
wanted="$route $version $(cat "$0" "$here/sglang-gpu.txt" | cksum)"
if [[ -f $receipt && $(<"$receipt") == "$wanted" ]]; then
  [[ $route == cpu ]] || lay_out_toolkit  # The driver may be new, as when an image was built without a GPU.
  echo "SGLang $version ($route) is already in $venv"
  exit
fi
if [[ -f $receipt && $(<"$receipt") != "$route "* ]]; then
  echo "$venv holds another route than '$route'. Remove it, or set SGLANG_VENV to another folder." >&2
  exit 1
fi

"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install --quiet --disable-pip-version-check uv==0.13.15
install() { "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" $dry_run "$@"; }

if [[ $route == gpu ]]; then
  [[ -n $dry_run ]] || bash "$here/install_programs.sh" g++:g++
  if [[ $version == "$pinned" ]]; then
    install --requirements "$here/sglang-gpu.txt"
  else
    echo "Only SGLang $pinned has pins, so $version gets the newest packages that it allows." >&2
    sed "s/^sglang==.*/sglang==$version/" "$here/sglang-gpu.in" | install --requirements -
  fi
  [[ -n $dry_run ]] || lay_out_toolkit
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
  packages=$(site_packages)
  printf '%s\n' "import sys, types; sys.modules.setdefault('torchvision._meta_registrations', types.ModuleType('unused'))" \
    >"$packages/codescout_without_cuda.pth"
  mkdir -p "$packages/vllm"
  : >"$packages/vllm/__init__.py"
  printf '%s\n' "rotary_embedding = None" >"$packages/vllm/_custom_ops.py"
  # Its LoRA layers and its record of routing ask for pinned memory, which only a GPU's driver can give.
  srt=$packages/sglang/srt
  [[ -n $dry_run ]] || sed -i 's/pin_memory=True/pin_memory=False/; s/\.pin_memory()//' \
    "$srt/lora/layers.py" "$srt/lora/backend/torch_backend.py" "$srt/state_capturer/base.py"
  [[ -n $dry_run ]] || interpret_delta_nets
fi

if [[ -n $dry_run ]]; then
  echo "SGLang $version ($route) resolves"
else
  echo "$wanted" >"$receipt"
  echo "SGLang $version ($route) is in $venv"
fi
