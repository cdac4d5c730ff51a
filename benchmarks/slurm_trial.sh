#!/usr/bin/env bash
# Run the Slurm profile on a real two-node Slurm, all on this machine: check the cluster, prepare,
# train with a rank killed and a node killed on the way, and export. The data is synthetic.
#
#   apt-get install slurmctld slurmd slurmdbd slurm-client munge mariadb-server
#   sudo benchmarks/slurm_trial.sh
#
# The daemons live in namespaces of their own, with only a loopback, and end with this script.
set -euo pipefail
if [ $$ != 1 ]; then
    exec unshare --net --uts --pid --mount-proc --fork --kill-child "$0"
fi
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
cd "$work"
hostname localhost
ip link set lo up
ip address add 10.77.0.1/32 dev lo  # Slurm resolves no name on a host that has only 127.0.0.1
mount -t tmpfs none /run
mkdir /run/munge state

until_ready() { for _ in $(seq 3000); do "$@" &>/dev/null && return; sleep 0.1; done; "$@"; }

export SLURM_CONF=$work/slurm.conf
cat >slurm.conf <<END
ClusterName=trial
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool-%n
SlurmdPidFile=/run/slurmd-%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=bf_interval=2
AuthInfo=cred_expire=10
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
NodeName=first NodeAddr=127.0.0.1 Port=6830 CPUs=4 RealMemory=64000
NodeName=second NodeAddr=127.0.0.1 Port=6831 CPUs=4 RealMemory=64000
PartitionName=trial Nodes=ALL Default=YES
END
cat >slurmdbd.conf <<END
DbdHost=localhost
SlurmUser=root
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
END
chmod 600 slurmdbd.conf
{ cat /etc/hosts; echo "127.0.0.1 first second"; } >hosts
mount --bind hosts /etc/hosts

# TorchX reads a job's state with sacct, which needs the accounting database.
mungekey --create --keyfile "$work/munge.key"
munged --force --key-file "$work/munge.key" --log-file munge.log --seed-file "$work/munge.seed" 2>/dev/null
database=(--no-defaults --user=root "--datadir=$work/database")
mariadb-install-db "${database[@]}" >database.log 2>&1
mariadbd "${database[@]}" --skip-grant-tables --socket=/run/database >>database.log 2>&1 &
until_ready mariadb-admin --no-defaults --socket=/run/database ping
slurmdbd -D 2>slurmdbd.log &
until_ready sacctmgr list cluster
slurmctld -D 2>slurmctld.log &
for node in first second; do slurmd -D -N $node 2>"slurmd-$node.log" & done
until_ready srun --nodes 2 --mem 1 true
sinfo --version

export TORCHXCONFIG=$root/jobs/profiles/slurm.torchxconfig
bin=${VENV:-$root/.venv}/bin
small=(--cpu 4 --memMB 8000)
nodes=(-j 2x1 --gpu 0 "${small[@]}")
config=(--config "$root/configs/criteo/xcrossnet_paper.yaml")
settings=(-- data.train=clicks.tsv data.cache=cache train.batch_size=64 train.epochs=1
    checkpoint.every_steps=20)
submit() { "$bin/torchx" run "$@" 2>>torchx.log | sed 's|.*/||'; }
has_ended() { [ -z "$(squeue --noheader --jobs "$1")" ]; }
has_saved() { [ "$(ls run/checkpoints | grep step- | tail -1)" \> "step-$(printf %09d "$1")" ]; }
finish() {
    until_ready has_ended "$1"
    cat slurm-"$1"-*-0.{out,err}
    until_ready sh -c "'$bin/torchx' status slurm://torchx/$1 2>&1 | grep -q 'State: SUCCEEDED'"
    echo "=== Job $1 succeeded"
}

"$bin/xcrossnet" synth --rows 20000 --out clicks.tsv
finish "$(submit xcrossnet.doctor "${nodes[@]}")"
finish "$(submit xcrossnet.prepare "${config[@]}" "${small[@]}" "${settings[@]}")"

job=$(submit xcrossnet.train "${config[@]}" --out run "${nodes[@]}" "${settings[@]}")
until_ready has_saved 0
echo "=== Killing a rank: the launchers should restart it"
kill -KILL "$(pgrep --newest --full xcrossnet_rec.cli.rank)"
until_ready has_saved 80
cat slurm-"$job"-train-0.{out,err}
echo "=== Killing a node's launcher: Slurm should requeue the job"
kill -KILL "$(pgrep --newest --full "^$bin/python.* xcrossnet_rec.cluster.node")"
finish "$job"
finish "$(submit xcrossnet.export --run run --out bundle "${small[@]}")"
