#!/usr/bin/env bash
# Everything that needs a GPU, within ten minutes, on a host that has torch and nvcc.
#
#   benchmarks/gpu.sh [--out DIR] [--wheels DIR] [--capture DIR] [--scene RUN_OR_FILE]...
#                     [--seconds N] [--rehearse]
#
# DIR/report.md has the verdict and the tables, and is rewritten after each part. A part that fails
# or hangs costs only its own result. docs/gpu.md describes the parts and the options.
set -uo pipefail
root=$(realpath "$(dirname "$0")/..")
USUAL=580 # seconds, which leaves time to stop the last part
out=gpu-report seconds=$USUAL device=cuda capture=() scenes=() small=()
while (($#)); do
  case $1 in
    --out) out=$2 ;;
    --wheels) export PIP_NO_INDEX=1 PIP_FIND_LINKS=$(realpath "$2") ;;
    --capture) capture=("$(realpath "$2")") ;;
    --scene) scenes+=("$(realpath "$2")") ;;
    --seconds) seconds=$2 ;;
    --rehearse) device=cpu small=(--small) && shift && continue ;;
    *) sed -n '2,8s/^# \?//p' "$0" >&2 && exit 2 ;;
  esac
  shift 2 || exit 2
done
mkdir -p "$out" && cd "$out" || exit 2
work=$(mktemp -d)
trap 'kill $(jobs -p) $(cat "$work"/*.pid 2> /dev/null) 2> /dev/null; rm -rf "$work"' EXIT
export PYTHONPATH=$work/package:$work/packages${PYTHONPATH:+:$PYTHONPATH} PATH=$PATH:$work/packages/bin
export AA_GAUSSIANS_OFFLINE=1 TORCH_HOME=$work PIP_RETRIES=0 PIP_DEFAULT_TIMEOUT=5

checks=(host packages build check tests memcheck racecheck synccheck training gsplat-build)
tables=(speed beside-gsplat kernels methods sizes waits)

report() {
  local name result verdict=PASS rows=""
  for name in "${checks[@]}" "${tables[@]}"; do
    result=$(cat "$work/$name.result" 2> /dev/null || echo "not run")
    [[ $result == passed* ]] || verdict=FAIL
    rows+="| [$name]($name.log) | $result |"$'\n'
  done
  {
    echo "# Verdict: $verdict${small:+ (a rehearsal on the CPU, whose figures mean nothing)}"
    printf '\n| Part | Result |\n| --- | --- |\n%s' "$rows"
    for name in training "${tables[@]}"; do
      [[ -e $work/$name.result ]] && grep -q '^| ---' "$name.log" &&
        printf '\n## %s\n\n' "$name" && grep '^|' "$name.log"
    done
  } > "$work/report.$BASHPID" 2> /dev/null
  cp "$work/report.$BASHPID" report.md
  [[ $verdict == PASS ]]
}

# part NAME MOST_SECONDS COMMAND... A longer run gives each part longer too.
part() {
  local name=$1 start=$SECONDS limit=$((($2 * seconds + USUAL - 1) / USUAL)) result
  limit=$((limit < seconds - start ? limit : seconds - start))
  shift 2
  if ((limit > 0)); then
    timeout --kill-after=3 "$limit" "$@" > "$name.log" 2>&1 < /dev/null &
    echo $! > "$work/$name.pid"
    wait $!
    case $? in
      0) result="passed in $((SECONDS - start)) s" ;;
      124) result="FAILED: stopped after $limit s" ;;
      *) result="FAILED: $(grep . "$name.log" | tail -n 1 | tr -d '|' | cut -c 1-150)" ;;
    esac
    rm "$work/$name.pid"
  fi
  echo "$name: ${result:=not run: no time was left}"
  echo "$result" > "$work/$name.result"
  report
}

parts=(python3 "$root/benchmarks/gpu_parts.py" --device "$device" "${small[@]}")
speed=(python3 "$root/benchmarks/speed.py" "${scenes[@]}" --device "$device" "${small[@]}")
build=(python3 -m pip install --verbose --no-build-isolation --no-deps --ignore-requires-python
  --target "$work/package" "$root")
tests=(python3 -m pytest -q -p no:cacheprovider --continue-on-collection-errors)
if [[ $device == cuda ]]; then
  export AA_GAUSSIANS_CUDA=1 NVCC_APPEND_FLAGS=-lineinfo
  host="nvidia-smi && nvcc --version"
  tests+=("$root/tests/core" -k cuda)
  sanitizer() { echo compute-sanitizer --tool "$1" --error-exitcode 1 --kernel-name kns=aag; }
else # the package is installed already, and there is neither a card nor a sanitizer for one
  host="uname -a"
  build+=(--dry-run)
  tests+=("$root/tests/core/test_first_use.py" -k "spare and portable")
  sanitizer() { :; }
fi

report
part host 20 sh -c "$host"
part packages 90 python3 "$root/benchmarks/gpu_packages.py" "$work/packages"
# gsplat compiles at its first use, which takes longer than all of our checks.
part gsplat-build 330 python3 -c "from gsplat.cuda._backend import _C; assert _C, 'gsplat has no kernels'" &
part build 200 "${build[@]}"
part check 60 python3 -c "from aa_gaussians.check import check; check()"
part tests 150 "${tests[@]}" &
for tool in memcheck racecheck synccheck; do
  # Without torch's cache, each array is an allocation whose ends the sanitizer knows.
  part $tool 150 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(sanitizer $tool) "${parts[@]}" exercise &
done
part training 150 "${parts[@]}" training "${capture[@]}"
wait # nothing else may run while there are clocks on

part speed 60 "${speed[@]}" --only scenes
part beside-gsplat 90 "${speed[@]}" --only scenes --peers gsplat
part kernels 40 "${parts[@]}" kernels "${scenes[@]:0:1}"
for table in methods sizes waits; do part $table 100 "${speed[@]}" --only $table; done

echo && report
status=$?
cat report.md
exit $status
