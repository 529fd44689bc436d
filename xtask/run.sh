#!/usr/bin/env bash
# Tests and times warpweld on this host's GPU, and writes report.txt and bench.json.
#
#   run.sh [-o FOLDER] [tests] [mpi] [memcheck] [racecheck] [bench] [multicast]
#
# With no stage named, all run. FOLDER defaults to `report`.
set -u -o pipefail

folder=report
if [ "${1-}" = -o ]; then folder=${2:?-o needs a folder}; shift 2; fi
stages=("$@")
[ $# -gt 0 ] || stages=(tests mpi memcheck racecheck bench multicast)
for stage in "${stages[@]}"; do
  case $stage in tests | mpi | memcheck | racecheck | bench | multicast) ;; *) echo "no stage '$stage'" >&2; exit 2 ;; esac
done
mkdir -p "$folder" && folder=$(cd "$folder" && pwd) && cd "$(dirname "$0")" || exit 1
export WARPWELD_SHARED=${WARPWELD_SHARED:-$PWD/shared}
readonly SKIPPED=77
readonly MAMBA2_TESTS=(cuda{,-sm_80}/ssd/{{,stage/,conv/,gated_norm/}random_,{,stage/}wild_,graphs/scan,pipelines})

stage_tests() {
  timeout 900 ./warpweld-suite cuda --skip /mpi/ --skip cuda-multicast
}

# Processes that share a GPU are time-sliced for milliseconds each, unless MPS lets them overlap.
stage_mpi() (
  if command -v nvidia-cuda-mps-control >/dev/null; then
    private=$(mktemp -d)
    export CUDA_MPS_PIPE_DIRECTORY=$private CUDA_MPS_LOG_DIRECTORY=$private
    trap 'echo quit | timeout 30 nvidia-cuda-mps-control; rm -rf "$private"' EXIT
    nvidia-cuda-mps-control -d >/dev/null 2>&1 </dev/null && echo "under MPS"
  fi
  timeout 1800 ./warpweld-suite cuda/mpi/ cuda-ipc/ cuda/command/mpi/
)

stage_memcheck() {
  command -v compute-sanitizer >/dev/null || { echo "no compute-sanitizer"; return $SKIPPED; }
  timeout 900 compute-sanitizer --tool memcheck --error-exitcode 1 ./warpweld-suite \
    cuda/threads/{1,2,3,4,8}/random_calls cuda/threads/8/late_sharer cuda-sm_80/threads/4/random_calls \
    cuda/threads/2/{every_option,sentinel_look_alikes,wide_rows} cuda/threads/3/awkward_shapes \
    cuda/threads/3/{every_format,rows_in_pieces,long_rows_in_pieces} \
    cuda/threads/3/plans/{built_ins,types,odd_sizes,switch,pipelines,flag_wrap,trace} \
    cuda/quant/{random_calls,large_calls,padding,windows,empty,interleave} "${MAMBA2_TESTS[@]}"
}

stage_racecheck() {
  command -v compute-sanitizer >/dev/null || { echo "no compute-sanitizer"; return $SKIPPED; }
  WARPWELD_BRIEF=1 timeout 900 compute-sanitizer --tool racecheck --error-exitcode 1 \
    ./warpweld-suite "${MAMBA2_TESTS[@]}"
}

stage_bench() {
  timeout 900 ./warpweld-bench --commit "$(cat commit)" --json "$folder/bench.json"
}

# The tests and the timings have a rank on each GPU.
stage_multicast() {
  local gpus transport operation
  ./warpweld info --device cuda | grep -q '^multicast: works' || { echo "no multicast"; return $SKIPPED; }
  gpus=$(./warpweld info --device cuda | grep -c '^device ')
  timeout 1800 ./warpweld-suite cuda-multicast/ || return 1
  for operation in all-reduce fused; do
    for transport in p2p auto multicast; do
      printf '\n%s, --transport %s\n' $operation $transport
      timeout 600 ./warpweld bench $operation --device cuda --transport $transport --symmetric \
        -g "$gpus" -d bfloat16 -b 16K -e 64M -f 4 -G 10 || return 1
    done
  done
}

report() {
  local stage verdicts=() status=0
  echo "commit $(cat commit)"
  timeout 60 ./warpweld info --device cuda || return 1
  for stage in "${stages[@]}"; do
    printf '\n== %s\n' "$stage"
    "stage_$stage"
    case $? in
      0) verdicts+=("$stage: no failure") ;;
      "$SKIPPED") verdicts+=("$stage: skipped") ;;
      *) verdicts+=("$stage: FAILED"); status=1 ;;
    esac
  done
  printf '\n'; printf '%s\n' "${verdicts[@]}"
  return $status
}

report 2>&1 | tee "$folder/report.txt"
