"""Images for Apptainer."""

from tests.desk import APPTAINER, Desk

ENV = {"PATH": f"{APPTAINER.parent}:/usr/bin:/bin"}

# This machine's Python and the libraries that wheels count on, since there is no registry.
_BUILD = r"""
mkdir -p image/{etc,tmp,var/tmp,usr/{bin,lib,lib64}}
ln -s usr/{bin,lib,lib64} image
touch image/etc/{passwd,group}
python=$(realpath /usr/bin/python3)
cp -r /usr/lib/${python##*/} image/usr/lib
ln -s $python image/usr/bin/python3
files=$(ls /usr/bin/{sh,cat} $python \
    /usr/lib/*/lib{stdc++.so.6,pthread.so.0,dl.so.2,rt.so.1,gcc_s.so.1})
for file in $files $(ldd $files /usr/lib/python3*/lib-dynload/*.so | grep -o '\s/\S*' | sort -u); do
    install -D $file image$file
done
mkdir image/.singularity.d
printf '#!/bin/sh\nexec python3 "$@"\n' >image/.singularity.d/runscript
chmod +x image/.singularity.d/runscript
apptainer build --mksquashfs-args=-noD image.sif image
"""


def build_images(host):
    """A folder with `image`, a sandbox, and `image.sif`. Both have Debian's Python."""
    desk = Desk.new(host, "alice")
    desk.run(["bash", "-ec", _BUILD], ENV)
    return desk.folder
