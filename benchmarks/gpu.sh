#!/usr/bin/env bash
# The whole GPU check, for a host with no network: build, check, compute-sanitizer, a real training
# and the benchmark. Each part leaves a log in OUT, and a failure does not stop the later ones.
#
#   benchmarks/gpu.sh DATA OUT [PART...]
#
# DATA holds lego/ and splats/playbot/. The host needs torch, nvcc, cmake and ninja. Whatever else
# it lacks can be carried as wheels in the folder named by WHEELS: nanobind for the build; numpy,
# scipy, psutil, plyfile, pillow, zstandard and tyro for the core; pytest, filelock and torchmetrics
# for the tests; gsplat and pytorch-msssim for the baseline; nerfstudio and its imports for ns-train.
set -uo pipefail
data=$(realpath "$1") out=$(realpath -m "$2")
shift 2
cd "$(dirname "$0")/.."
mkdir -p "$out"
export PYTHONPATH=$PWD:$PWD/build/wheels${PYTHONPATH:+:$PYTHONPATH} AA_GAUSSIANS_OFFLINE=1
export NERFSTUDIO_METHOD_CONFIGS=mip-splatting=aa_gaussians.studio.specs:mip_splatting

build() {
  [[ -z ${WHEELS:-} ]] || python3 -m pip install --no-index --no-deps --target build/wheels "$WHEELS"/*.whl
  cmake -S . -B build/gpu -G Ninja -DCMAKE_BUILD_TYPE=Release -DAAG_CUDA=ON \
    -DPython_EXECUTABLE="$(command -v python3)" -DCMAKE_CUDA_ARCHITECTURES="${CUDAARCHS:-native}" \
    -DCMAKE_CUDA_FLAGS="-Xptxas=-v -lineinfo" &&
    cmake --build build/gpu && cmake --install build/gpu --prefix .
}
check_code='from aa_gaussians.check import check; check()'
check() { nvidia-smi && python3 -c "$check_code"; }
tests() { python3 -m pytest -q tests/core -k "cuda"; }
sanitize() {
  for tool in memcheck racecheck synccheck; do
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" --error-exitcode 1 \
      --kernel-name kns=aag python3 -c "$check_code" || return
  done
}
train() {
  time python3 -m nerfstudio.scripts.train mip-splatting --machine.device-type cuda \
    --output-dir "$out" blender-data --data "$data/lego"
}
speed() { python3 benchmarks/speed.py "$data/splats/playbot"; }

status=0
for part in ${@:-build check tests sanitize train speed}; do
  if "$part" > "$out/$part.log" 2>&1; then echo "$part: passed"; else echo "$part: FAILED" && status=1; fi
  tail -n 12 "$out/$part.log"
done
exit $status
