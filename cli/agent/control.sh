#!/bin/bash
# Written by `braid up`, and removed by `braid down`.
#
# Gives this node its control address, and a route to every other node's: over the fabric, or else
# over the LAN. The kernel passes over a route whose cable has no carrier. This script is for the
# rest, and systemd runs it whenever a device changes or another node asks:
#   - a network manager drops the routes of a device that it configures again;
#   - a node behind a switch keeps its carrier when another's cable is pulled.
# It ends once every neighbour answers on the fabric.
set -u

plan=/etc/braid/control
device=braid0
table=20700
port=20700
priority=207

read -r _ own block mtu < <(grep '^address ' "$plan") || exit 1
mapfile -t fabric < <(sed -n 's/^fabric //p' "$plan")
mapfile -t lan < <(sed -n 's/^lan //p' "$plan")
mapfile -t forwarding < <(sed -n 's/^forward //p' "$plan")

# networkd removes the routes and rules of others, but never the kernel's.
ours="table $table protocol kernel"
rules=("priority $priority to $block $ours"
    "priority $((priority + 1)) from $own prohibit protocol kernel")

# A device may be down, or gone from the bus, and what is to be removed may not be there.
try() {
    ip -force -batch - 2>/dev/null || true
}

route_by_lan() {
    local entry peer by
    for entry in "${lan[@]}"; do
        read -r peer by _ <<<"$entry"
        echo "route replace $peer dev $by src $own mtu $mtu metric 100 $ours"
    done
}

# With its hardware address given, no host of the LAN can pose as a node by answering ARP. These
# come after the routes, since a neighbour that fails ends the batch.
pin_neighbours() {
    local entry peer by mac
    for entry in "${lan[@]}"; do
        read -r peer by mac <<<"$entry"
        echo "neighbour replace $peer dev $by lladdr $mac nud permanent"
    done
}

route_by_fabric() {
    local peer by via metric
    read -r peer by via metric <<<"$2"
    echo "route $1 $peer via $via dev $by onlink src $own mtu $mtu metric $metric $ours"
}

# Docker and ufw drop whatever else is forwarded.
firewall() {
    iptables -w "$1" FORWARD -i "$2" -s "$block" -d "$block" -j ACCEPT 2>/dev/null
}

# The rules come first. The second lets the address answer nobody but the other nodes.
set_up() {
    local entry
    printf 'rule add %s\n' "${rules[@]}" | try
    if ! ip rule show priority $((priority + 1)) | grep -qF "from $own prohibit"; then
        echo "the kernel does not take the routing rules" >&2
        exit 1
    fi
    printf "link add name $device type %s\n" dummy ifb | try
    ip link set dev $device addrgenmode none 2>/dev/null
    ip link set dev $device up || exit 1
    ip address replace "$own/32" dev $device || exit 1
    try <<<"route replace unreachable $block metric 200 $ours"
    try <<<"$routes"
    for entry in "${forwarding[@]}"; do
        firewall -C "$entry" || firewall -I "$entry" || true
    done
}

# Asks each next hop by ARP, which no firewall hides, and keeps the routes of those that answer.
# Returns whether all did. A silent one is asked to look too, which is all that a datagram can do.
check() {
    local entry peer by via answers silent=() changes=()
    for entry in "${fabric[@]}"; do
        read -r _ by via _ <<<"$entry"
        ip neighbour change "$via" dev "$by" nud probe || ip neighbour replace "$via" dev "$by" use
    done 2>/dev/null
    # A manager that is at work on a device may drop its routes again.
    for _ in 1 2 3 4; do
        sleep 0.5
        try <<<"$routes"
    done
    answers=$(ip -4 neighbour show nud reachable)
    for entry in "${fabric[@]}"; do
        read -r peer by via _ <<<"$entry"
        if [[ $'\n'$answers == *$'\n'"$via dev $by "* ]]; then
            changes+=("$(route_by_fabric replace "$entry")")
        else
            changes+=("$(route_by_fabric delete "$entry")")
            silent+=("$peer")
        fi
    done
    routes=$(printf '%s\n' "${changes[@]}" && route_by_lan && pin_neighbours)
    try <<<"$routes"
    if [[ ${silent[*]} != "$reported" ]]; then
        echo "next hops on the fabric are silent for: ${silent[*]:-no node}"
    fi
    reported=${silent[*]}
    for peer in "${silent[@]}"; do
        { echo >"/dev/udp/$peer/$port"; } 2>/dev/null
    done
    [[ -z $reported ]]
}

remove() {
    local entry peer by
    {
        echo "link delete dev $device"
        printf 'rule delete %s\n' "${rules[@]}"
    } | try
    try <<<"route flush table $table"
    for entry in "${lan[@]}"; do
        read -r peer by _ <<<"$entry"
        try <<<"neighbour delete $peer dev $by"
    done
    for entry in "${forwarding[@]}"; do
        firewall -D "$entry" || true
    done
}

# Until a check says otherwise, every next hop is taken to be there.
routes=$(
    for entry in "${fabric[@]}"; do
        route_by_fabric replace "$entry"
    done
    route_by_lan
    pin_neighbours
)
reported=
case ${1-} in
set) set_up ;;
check) until check; do :; done ;;
remove) remove ;;
*) echo "usage: $0 set|check|remove" >&2 && exit 2 ;;
esac
