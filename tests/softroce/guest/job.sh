# shellcheck shell=bash
# Sourced by the jobs of `cluster`, whose one argument is the build folder. Each node drives a rank
# of tests/e2e/library/puppet.c, and reads Soft-RoCE's counters to see where the data went.
# shellcheck source=tests/softroce/guest/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/common.sh"

readonly build=$1 log=/run/rank.log
# In words. Such a call is several times `trickle` packets of 4 KiB, and heartbeats are far fewer.
# A failed cable, or RDMA that has failed on a sound one.
readonly failed='between .* has failed'
readonly large=400000 trickle=60
readonly -A operations=([all_reduce]=0 [alltoall]=5 [shift]=8)
readonly rdma_devices=(rocep1s0f0 roceP2p1s0f0 rocep1s0f1 roceP2p1s0f1)
steps=0

fail() {
    cat "$log" >&2
    echo "$*" >&2
    exit 1
}

together() {
    barrier "step$((++steps))" || fail "another node has failed"
}

tell() {
    echo "$*" >&"$orders"
}

# Sets `text` to the rest of the answer.
answered() {
    local code
    read -r -t 150 -u "$answers" code _ text || fail "the rank has ended, or hangs"
    ((code == 0)) || fail "error $code: $text"
}

ask() {
    tell "$@"
    answered
}

# start [SETTING...]: starts this node's rank, with communicator 0.
start() {
    local id=$SHARED/id$steps
    rm -f /run/orders /run/answers
    mkfifo /run/orders /run/answers
    env BRAID_DEVICE=cpu "LD_PRELOAD=$build/tests/librig_doze.so" "$@" \
        "$build/tests/cluster_puppet" </run/orders >/run/answers 2>"$log" &
    rank_pid=$!
    exec {orders}>/run/orders {answers}</run/answers
    if ((NODE == 1)); then ask id "$id"; else ask shell :; fi
    together
    ask init 0 "$id" $((NODE - 1)) "$NODES"
    echo "init took $text s"
}

finish() {
    together
    ask destroy 0
    tell exit
    wait "$rank_pid" || fail "the rank did not end cleanly"
    exec {orders}>&- {answers}<&-
}

# expect_warnings [PATTERN...]: the rank has given a warning for each, and none of another kind.
# A guest that is short of a core can hold a half's packets back until it really has fallen silent,
# so cables may be named more often than they are pulled. tests/e2e/library counts those warnings.
expect_warnings() {
    local pattern deadline=$((SECONDS + 30))
    for pattern; do
        until grep -Eq "warning: .*$pattern" "$log"; do
            ((SECONDS < deadline)) || fail "no warning has '$pattern'"
            pause 0.2
        done
    done
    local others=0
    for pattern; do
        [[ $pattern == "$failed"* ]] || others=$((others + 1))
    done
    (($(grep -cv "$failed" "$log") == others)) || fail "there is a warning too many"
}

# read_counters COUNTER: sets `counts`, by device. One that is not there has counted nothing.
read_counters() {
    local i file
    for i in 0 1 2 3; do
        file=/sys/class/infiniband/${rdma_devices[i]}/ports/1/hw_counters/$1
        counts[i]=0
        [[ ! -e $file ]] || read -r "counts[i]" <"$file"
    done
}

# measure COMMUNICATOR OPERATION: sets `used` to a digit for each half that had data by RDMA, and
# `packets` to the number that arrived. Acknowledgements are packets too, so both ends see a half.
measure() {
    local i before
    read_counters rcvd_pkts
    before=("${counts[@]}")
    together
    ask call "$1" "${operations[$2]}" "$large" 1 1
    together
    read_counters rcvd_pkts
    used='' packets=0
    for i in 0 1 2 3; do
        ((counts[i] - before[i] < trickle)) || used+=$i
        packets=$((packets + counts[i] - before[i]))
    done
}

# await_use HALVES...: all-reduces until every node uses just the halves in its own argument.
await_use() {
    local round wanted=${*:NODE:1}
    for ((round = 0; round < 30; round++)); do
        measure 0 all_reduce
        [[ $used == "$wanted" ]] || : >"$SHARED/unmet$((steps + 1))"
        together
        [[ -e $SHARED/unmet$steps ]] || return 0
    done
    fail "the data arrives by the halves '$used', and not '$wanted'"
}

# One round of a churn at each size: the puppet's `all` takes an emulated core too long.
try_every_operation() {
    local count
    for count in 1 5003 100003; do
        tell churn 0 $count
        tell stop
        answered
    done
}

# during_calls COMMAND...: the first node runs it while all are in checked calls.
during_calls() {
    tell churn 0 9000
    together
    ((NODE != 1)) || "$@"
    together
    tell stop
    answered
    echo "$*: the longest of ${text% *} rounds took ${text#* } s"
}

check_no_receive_was_missing() {
    read_counters send_rnr_err
    [[ ${counts[*]} == '0 0 0 0' ]] || fail "a message found no receive posted: ${counts[*]}"
}
