#!/bin/sh
# unpack_slurm.sh SUITE FOLDER: the Slurm of another Debian release, from this machine's mirror.
# Its programs are pointed at that release's libraries, so that nothing has to be installed.
set -eu
suite=$1 folder=$2
umask 022
# shellcheck disable=SC2016
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Identifier: Packages' |
    grep -m1 '/debian/*$')
rm -rf "$folder"
work=$folder/apt
mkdir -p "$work/lists/partial" "$work/archives/partial" "$work/empty" "$folder/programs"
: >"$work/status"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >"$work/sources.list"
printf '#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n' >"$work/apt.conf"
apt() {
    apt-get -qq -c "$work/apt.conf" -o "Dir::Etc::SourceList=$work/sources.list" \
        -o "Dir::Etc::SourceParts=$work/empty" -o "Dir::State::Lists=$work/lists" \
        -o "Dir::State::Status=$work/status" -o "Dir::State::extended_states=$work/states" \
        -o "Dir::Cache=$work" -o "Dir::Cache::Archives=$work/archives" -o Debug::NoLocking=true "$@"
}
apt update
apt install --yes --download-only --no-install-recommends slurmd slurmctld slurm-client slurmdbd
for package in "$work"/archives/*.deb; do dpkg-deb --extract "$package" "$folder"; done
rm -r "$work"

libraries=$(echo "$folder"/usr/lib/*-linux-gnu)
ln -s "$libraries/slurm-wlm" "$folder/plugins"
path=$libraries:$libraries/slurm-wlm
for plugin in "$libraries"/slurm-wlm/*.so; do patchelf --force-rpath --set-rpath "$path" "$plugin"; done
for name in sbatch scancel scontrol sinfo squeue srun sacct sacctmgr slurmd slurmctld slurmdbd slurmstepd; do
    program=$(find "$folder/usr/bin" "$folder/usr/sbin" -type f \( -name "$name" -o -name "$name-wlm" \))
    cp "$program" "$folder/programs/$name"
    patchelf --force-rpath --set-rpath "$path" "$folder/programs/$name"
    patchelf --set-interpreter "$(echo "$libraries"/ld-linux*.so.[0-9])" "$folder/programs/$name"
done
