# shellcheck shell=bash
# Sourced by the scripts that run inside a guest. They rewire the network, so this stops them
# anywhere else.
if ! grep -qw braid.rig=1 /proc/cmdline; then
    echo "${0##*/}: this runs only in a guest of the rig" >&2
    exit 99
fi

# pause SECONDS: for loops that poll. Starting `sleep` costs an emulated core more than the job does.
pause() {
    [[ -p /run/never ]] || mkfifo /run/never
    read -r -t "$1" <>/run/never || true
}
export -f pause

# set_ipv4 NAME VALUE: changes a setting for all devices.
set_ipv4() {
    echo "$2" >"/proc/sys/net/ipv4/conf/all/$1"
}

# Nothing else is on these cables, and probing would leave new addresses unusable for a second.
echo 0 | tee /proc/sys/net/ipv6/conf/*/accept_dad >/dev/null

# await_addresses DEVICE...: waits until each is up, and has its link-local address.
await_addresses() {
    local device
    for device; do
        until [[ $(ip -6 -brief address show dev "$device" -tentative) == *' UP '*fe80:* ]]; do
            sleep 0.1
        done
    done
}
