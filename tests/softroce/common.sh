# shellcheck shell=bash
# shellcheck disable=SC2034  # the variables are for the scripts that source this
# Sourced by the rig's scripts that run on the host.

rig=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=scripts/common.sh
. "$rig/../../scripts/common.sh"
# The guests' kernel and initial ramdisks, which `prepare` makes.
kit=$cache/rig
# A ramdisk is named for its sources, so that checkouts of different ages can share the cache.
initrd=$kit/initrd-$(cat "$rig"/{prepare,guest/init,guest/stage2} | cksum | cut -d ' ' -f 1)
readonly rig kit initrd

# Says what is wrong, then shows the comment at the top of the script.
usage() {
    say "$@"
    sed -n '2,/^[^#]/s/^# \?//p' "$0" >&2
    exit 2
}

# A value for one of qemu's options, in which a comma would start the next one.
qemu_text() {
    printf '%s' "${1//,/,,}"
}
