# shellcheck shell=bash
# shellcheck disable=SC2034  # the variables are for the scripts that source this
# Sourced by the scripts in this folder.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Downloads live outside the checkout, so that `make clean` and a fresh clone do not repeat them.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/braid
readonly root cache

say() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
}

die() {
    say "$@"
    exit 1
}

have() {
    command -v "$1" >/dev/null
}

has_gpu() {
    [[ $(timeout 30 nvidia-smi -L 2>/dev/null) == *"GPU "[0-9]* ]]
}

# Compilers grow their heaps a page at a time, which is dear in a virtual machine.
spare_page_faults() {
    export GLIBC_TUNABLES=glibc.malloc.hugetlb=1:glibc.malloc.top_pad=16777216:glibc.malloc.tcache_count=1000
}

# Says what is wrong, then repeats the usage line from the top of the script.
wrong_usage() {
    say "$@"
    sed -n 's/^# \(Usage: \)/\1/p' "$0" >&2
    exit 2
}

step_lines=() step_failures=0

# step NAME COMMAND...: runs the command, and notes its outcome and time for sum_up. Call it
# plainly: inside a condition, bash would not stop a function at its first failure.
step() {
    local start=$SECONDS verdict=ok status
    printf '\n==== %s\n' "$1"
    set +e
    (
        set -e
        "${@:2}"
    )
    status=$?
    set -e
    if ((status)); then
        verdict=FAILED
        ((++step_failures))
    fi
    step_lines+=("$(printf '%-7s %4d s  %s' "$verdict" $((SECONDS - start)) "$1")")
    echo "${step_lines[-1]}"
}

# step_skip NAME WHY
step_skip() {
    step_lines+=("$(printf '%-14s  %s: %s' skipped "$1" "$2")")
}

# Lists the steps, and fails if any did.
sum_up() {
    printf '\n==== %d s in all\n' "$SECONDS"
    printf '%s\n' "${step_lines[@]}"
    ((step_failures == 0))
}
