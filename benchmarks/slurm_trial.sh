#!/usr/bin/env bash
# Run the Slurm profile on a real two-node Slurm, all on this machine.
#
#   apt-get install slurmctld slurmd slurmdbd slurm-client munge mariadb-server
#   sudo benchmarks/slurm_trial.sh gpus        jobs that ask for GPUs, which are fake ones here
#   sudo benchmarks/slurm_trial.sh doctor      the cluster check
#   sudo benchmarks/slurm_trial.sh train [DIR] prepare, train with a rank and then a node killed,
#                                              export and serve. DIR holds Criteo's train.txt,
#                                              valid.txt and test.txt; without it, synthetic rows
#
# The daemons live in namespaces of their own, with only a loopback, and end with this script.
set -euo pipefail
if [ $$ != 1 ]; then
    exec unshare --net --uts --pid --mount-proc --fork --kill-child "$0" "$@"
fi
root=$(cd "$(dirname "$0")/.." && pwd)
part=${1:?name a part: gpus, doctor or train}
data=${2:+$(realpath "$2")}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
cd "$work"
hostname localhost
ip link set lo up
ip address add 10.77.0.1/32 dev lo  # Slurm resolves no name on a host that has only 127.0.0.1
mount -t tmpfs none /run
mkdir /run/munge state

until_ready() { for _ in $(seq 9000); do "$@" &>/dev/null && return; sleep 0.1; done; "$@"; }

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
GresTypes=gpu
SelectType=select/cons_tres
SchedulerParameters=bf_interval=2
AuthInfo=cred_expire=10
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
NodeName=first NodeAddr=127.0.0.1 Port=6830 CPUs=4 RealMemory=64000 Gres=gpu:2
NodeName=second NodeAddr=127.0.0.1 Port=6831 CPUs=4 RealMemory=64000 Gres=gpu:2
PartitionName=trial Nodes=ALL Default=YES
END
mkdir /run/fake
for number in 0 1 2 3; do mknod /run/fake/gpu$number c 1 3; done  # each is a /dev/null
cat >gres.conf <<END
NodeName=first Name=gpu File=/run/fake/gpu[0-1] Flags=nvidia_gpu_env
NodeName=second Name=gpu File=/run/fake/gpu[2-3] Flags=nvidia_gpu_env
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
config=(--config "$root/configs/criteo/xcrossnet_small.yaml")
if [ "$data" ]; then
    settings=(data.train="$data/train.txt" data.valid="$data/valid.txt" data.test="$data/test.txt")
else
    "$bin/xcrossnet" synth --rows 20000 --out clicks.tsv
    settings=(data.train=clicks.tsv train.batch_size=128 train.epochs=2)
fi
settings+=(data.cache=cache checkpoint.every_steps=20)

submit() { "$bin/torchx" run "$@" 2>>torchx.log | sed 's|.*/||'; }
has_ended() { [ -z "$(squeue --noheader --jobs "$1")" ]; }
has_saved() { [ "$(ls run/checkpoints | grep step- | tail -1)" \> "step-$(printf %09d "$1")" ]; }
finish() {
    until_ready has_ended "$1"
    cat slurm-"$1"-*-0.{out,err}
    until_ready sh -c "sacct --noheader --allocations --format state -j $1 | grep -q ${2:-COMPLETED}"
    echo "=== Job $1: ${2:-COMPLETED}"
}

try_gpus() {
    local train=(xcrossnet.train "${config[@]}" --out run -j 2x1 --gpu 2 --requeues 0 "${small[@]}")
    job=$(submit "${train[@]}" -- "${settings[@]}")
    echo "=== Each node should get its GPUs, and the job should refuse to train without real ones"
    until_ready pgrep --full xcrossnet_rec.cli.rank
    for launcher in $(pgrep --full "^$bin/python.* xcrossnet_rec.cluster.node"); do
        grep -zE '^(SLURMD_NODENAME|CUDA_VISIBLE_DEVICES|SLURM_GPUS_ON_NODE)=' \
            "/proc/$launcher/environ" | xargs -0
    done
    finish "$job" FAILED
    grep -q "The job asked for GPUs" slurm-"$job"-train-0.err
}

try_doctor() { finish "$(submit xcrossnet.doctor -j 2x1 --gpu 0 "${small[@]}")"; }

try_train() {
    finish "$(submit xcrossnet.prepare "${config[@]}" "${small[@]}" -- "${settings[@]}")"
    job=$(submit xcrossnet.train "${config[@]}" --out run -j 2x1 --gpu 0 "${small[@]}" \
        -- "${settings[@]}")
    until_ready has_saved 0
    echo "=== Killing a rank: the launchers should restart it"
    kill -KILL "$(pgrep --newest --full xcrossnet_rec.cli.rank)"
    until_ready has_saved 120
    cat slurm-"$job"-train-0.{out,err}
    echo "=== Killing a node's launcher, and so its rank: Slurm should requeue the job"
    kill -KILL "$(pgrep --newest --full "^$bin/python.* xcrossnet_rec.cluster.node")"
    finish "$job"
    finish "$(submit xcrossnet.export --run run --out bundle "${small[@]}")"
    "$bin/xcrossnet" serve bundle --port 8000 &
    until_ready curl --fail --silent --json @bundle/example.json 127.0.0.1:8000/predict
    curl --fail --silent --json @bundle/example.json 127.0.0.1:8000/predict
    [ -z "$data" ] || "$bin/xcrossnet" evaluate bundle "$data/test.txt"
}

"try_$part"
