#!/bin/sh
# Two hosts on this machine: network namespaces with names of their own, joined by one cable and to nothing else.
# usage: two_hosts.sh NAME make|remove         NAME is a prefix for the namespaces. It needs root
#        two_hosts.sh NAME cut|slow            takes the cable down, or limits it to 1 MB a second
#        two_hosts.sh NAME received            prints how many bytes have reached the second host
#        two_hosts.sh NAME left                prints the command of each process that is on either
#        two_hosts.sh NAME HOST COMMAND...     runs a command on 192.0.2.1 or 192.0.2.2, as ssh would
set -eu

name=$1 action=$2
shift 2

case $action in
make)
    ip netns add "$name-1"
    ip netns add "$name-2"
    unshare --uts true
    ip link add name cable netns "$name-1" type veth peer name cable netns "$name-2"
    for host in 1 2; do
        ip -n "$name-$host" address add "192.0.2.$host/24" dev cable
        ip -n "$name-$host" link set lo up
        ip -n "$name-$host" link set cable up
    done
    ;;
remove)
    for host in 1 2; do
        ip netns pids "$name-$host" | xargs -r kill -9 || true
        ip netns delete "$name-$host"
    done
    ;;
cut) ip -n "$name-2" link set cable down ;;
slow) tc -n "$name-1" qdisc add dev cable root tbf rate 8mbit burst 64k latency 100ms ;;
received) ip netns exec "$name-2" cat /sys/class/net/cable/statistics/rx_bytes ;;
left) for id in $(ip netns pids "$name-1" && ip netns pids "$name-2"); do cat "/proc/$id/comm" 2>/dev/null || true; done ;;
# No status comes back, as none could over a cable that is cut.
192.0.2.[12]) exec ip netns exec "$name-${action##*.}" unshare --uts sh -c "hostname host${action##*.} && $*
    exit 0" ;;
*) echo "two_hosts.sh: there is no action or host '$action'" >&2 && exit 2 ;;
esac
