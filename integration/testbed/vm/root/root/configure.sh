# Runs once, on the disk that the guests share. A guest's host name gives it its role.
useradd --uid 61001 --user-group --no-create-home --shell /bin/bash alice
useradd --uid 61002 --user-group --no-create-home --shell /bin/bash bob
mkdir -p /shared
for number in 10 11 12; do
    printf '[Match]\nMACAddress=52:54:00:00:00:%s\n[Network]\nAddress=192.0.2.%s/24\n%s\n' \
        $number $number LinkLocalAddressing=no >/etc/systemd/network/$number.network
done
only_on() {
    mkdir -p "/etc/systemd/system/$2.service.d"
    printf '[Unit]\nConditionHost=%s\n%s\n' "$1" "${3:-}" >"/etc/systemd/system/$2.service.d/role.conf"
}
only_on head slurmctld
only_on head nfs-server
only_on head nfs-mountd
only_on 'n?' slurmd 'RequiresMountsFor=/home /shared'
systemctl --quiet enable systemd-networkd exports slurmctld slurmd nfs-server
systemctl --quiet mask getty@tty1 serial-getty@ttyS0 e2scrub_reap apt-daily.timer \
    modprobe@drm modprobe@dm_mod modprobe@efi_pstore apt-daily-upgrade.timer \
    dpkg-db-backup.timer e2scrub_all.timer fstrim.timer
echo DefaultTimeoutStartSec=10min >>/etc/systemd/system.conf
# Two devices that answer, to stand for GPUs where only the right to open one matters.
printf 'c /dev/card%s 0666 - - - %s\n' 0 1:7 1 10:229 >/etc/tmpfiles.d/cards.conf
# Slurm cannot start a requeued job where its /tmp has outlasted a reboot.
echo 'R! /var/spool/job-tmp' >/etc/tmpfiles.d/job-tmp.conf
rm -f /etc/hostname /var/lib/dbus/machine-id
: >/etc/machine-id
