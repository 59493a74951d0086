#!/usr/bin/env bash
# A real, throw-away Slurm cluster on one machine, for tests. Needs root and
# Debian's slurm-wlm, munge and iproute2.
#
#   ./mini-slurm.sh up; eval "$(./mini-slurm.sh env)"; srun -N4 hostname; ./mini-slurm.sh down
#
# Hosts "login" and "node1".."nodeN" each get unnamed network, UTS, mount and PID
# namespaces, joined by a bridge inside "login"; there is no route out. Each host
# has one init process, and everything on the host ends when that process does.
set -euo pipefail
DIR=$(realpath -m "${MINI_SLURM_BASE:-${TMPDIR:-/var/tmp}}/mini-slurm.state")  # short path, no spaces
NODES=${MINI_SLURM_NODES:-4} GPUS=${MINI_SLURM_GPUS:-2} NET=10.77.0
export SLURM_CONF=$DIR/slurm.conf

# A pid file holds "PID START_TIME", so a recycled pid is never signalled.
stamp() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk -v p="$1" '$1 != "Z" {print p, $20}'; }
pid_of() { local p t; [[ -s $DIR/$1.pid ]] && read -r p t <"$DIR/$1.pid" && [[ $(stamp "$p") == "$p $t" ]] && echo "$p"; }
gone() { ! pid_of "$1" >/dev/null; }
on() { local p; p=$(pid_of "$1"); shift; nsenter -t "$p" -n -u -m -p -- "$@"; }
retry() { for _ in {1..300}; do "$@" && return; sleep 0.1; done; echo "timed out: $*; see $DIR/log" >&2; return 1; }
ready() { [[ $(on login /usr/bin/sinfo -hN -t idle,mix,alloc -o '%N %t' 2>/dev/null | grep -vc '\*') == "$NODES" ]]; }

start_host() {
    # shellcheck disable=SC2016  # expanded by the inner shell
    setsid -f unshare --net --uts --mount --pid --fork bash -ec '
        read -r -a st </proc/self/stat; mount -t proc proc /proc
        mount --bind "$1/hosts" /etc/hosts; mount --bind "$1/nsswitch.conf" /etc/nsswitch.conf
        hostname "$2"; ip link set lo up; echo "${st[0]} ${st[21]}" >"$1/$2.pid"
        while :; do sleep 3600; done' init "$DIR" "$1" </dev/null >"$DIR/log/$1.init" 2>&1
    retry pid_of "$1" >/dev/null
}

configure() {
    rm -rf "${DIR:?}"/{bin,ctld,spool,log,dev,munge.key}
    mkdir -p "$DIR"/{bin,ctld,spool,log,dev}
    (umask 077; head -c 128 /dev/urandom >"$DIR/munge.key")
    printf '%s: files\n' passwd group hosts services protocols >"$DIR/nsswitch.conf"
    { echo "127.0.0.1 localhost"; echo "$NET.254 login"
      for ((i = 1; i <= NODES; i++)); do echo "$NET.$i node$i"; done; } >"$DIR/hosts"
    for ((i = 0; i < GPUS; i++)); do
        mknod "$DIR/dev/gpu$i" c 1 3  # another /dev/null
        echo "Name=gpu File=$DIR/dev/gpu$i Flags=nvidia_gpu_env"
    done >"$DIR/gres.conf"
    cat >"$SLURM_CONF" <<CONF
ClusterName=mini
SlurmctldHost=login
AuthInfo=socket=$DIR/munge.sock
StateSaveLocation=$DIR/ctld
SlurmdSpoolDir=$DIR/spool/%n
SlurmctldPidFile=$DIR/ctld/pid
SlurmdPidFile=$DIR/spool/%n.pid
SlurmctldLogFile=$DIR/log/slurmctld.log
SlurmdLogFile=$DIR/log/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait=5
GresTypes=gpu
NodeName=node[1-$NODES] CPUs=8 RealMemory=4096 Gres=gpu:$GPUS
PartitionName=main Nodes=ALL Default=YES State=UP
CONF
}

up() {
    if ready; then return; fi
    down; configure; trap down EXIT
    start_host login
    on login sh -ec "ip link add br0 type bridge; ip addr add $NET.254/24 dev br0; ip link set br0 up"
    on login munged --socket="$DIR/munge.sock" --key-file="$DIR/munge.key" --pid-file="$DIR/ctld/munged.pid" \
        --log-file="$DIR/log/munged.log" --seed-file="$DIR/ctld/munged.seed"
    on login slurmctld -c
    for ((i = 1; i <= NODES; i++)); do
        start_host "node$i"
        nsenter -t "$(pid_of login)" -n ip link add "v$i" up master br0 type veth peer name eth0 netns "$(pid_of "node$i")"
        on "node$i" sh -ec "ip addr add $NET.$i/24 dev eth0; ip link set eth0 up; slurmd -N node$i"
    done
    # Slurm's commands must run on a cluster host: from outside, these enter "login".
    for c in srun sbatch salloc scancel squeue sinfo scontrol; do
        cat >"$DIR/bin/$c" <<WRAP
#!/bin/sh
cmp -s /etc/hosts "$DIR/hosts" && exec /usr/bin/$c "\$@"
cmp -s /proc/$(pid_of login)/root/etc/hosts "$DIR/hosts" || { echo "mini-slurm is down" >&2; exit 1; }
exec nsenter -t $(pid_of login) -n -u -m -p --wdns="\$PWD" -- /usr/bin/$c "\$@"
WRAP
        chmod +x "$DIR/bin/$c"
    done
    retry ready; trap - EXIT
}

down() {
    local f host p
    for f in "$DIR"/node*.pid "$DIR/login.pid"; do
        host=$(basename "$f" .pid)
        if p=$(pid_of "$host"); then kill -KILL "$p"; retry gone "$host"; fi
        rm -f "$f"
    done
    rm -rf "${DIR:?}"/{bin,munge.key,munge.sock,munge.sock.lock}
}

case ${1:-} in
    up) up ;;
    down) down ;;
    env) printf "export SLURM_CONF=%q PATH=%q:\"\$PATH\"\n" "$SLURM_CONF" "$DIR/bin" ;;
    on) on "${@:2}" ;;
    lose) kill -KILL "$(pid_of "$2")"; retry gone "$2" ;;
    *) echo "usage: $0 up|down|env|on HOST COMMAND...|lose HOST" >&2; exit 2 ;;
esac
