#!/usr/bin/env bash
# Builds the image localhost/stand-in in FOLDER, laid out as NVIDIA's RAPIDS image is: Debian, conda
# in /opt/conda for its group alone, the user rapids, and an entry point that prints a banner. It has
# no RAPIDS, and an old NumPy in place of RAPIDS' pinned packages. In localhost/stand-in-open, any
# user can run conda, as in the other bases. Needs root, debootstrap, micromamba and buildah.
set -euo pipefail
root=${1:?usage: $0 FOLDER}/rootfs

debootstrap --variant=minbase bookworm "$root"
micromamba create --yes --quiet --prefix "$root/opt/conda" --relocate-prefix /opt/conda \
  --always-copy -c conda-forge python=3.12 pip
printf '#!/bin/sh\necho "A licence banner"\nexec "$@"\n' >"$root/entrypoint.sh"
chmod 755 "$root/entrypoint.sh"
# pip may reach its index through a proxy that only this machine trusts.
cp "${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt}" "$root/trusted.crt"

image=$(buildah from scratch)
buildah add --quiet "$image" "$root" /
buildah config --env PATH=/opt/conda/bin:/usr/local/bin:/usr/sbin:/usr/bin:/bin \
  --env PIP_CERT=/trusted.crt "$image"
buildah run "$image" -- groupadd conda
buildah run "$image" -- useradd --create-home --uid 1001 --gid conda rapids
buildah run "$image" -- python -m pip install --quiet numpy==2.1.3
buildah run "$image" -- chmod 750 /home/rapids
buildah config --user rapids --entrypoint '["/entrypoint.sh"]' "$image"
buildah commit --quiet "$image" localhost/stand-in-open
buildah config --user root "$image"
buildah run "$image" -- sh -c 'chown -R root:conda /opt/conda && chmod -R 770 /opt/conda'
buildah config --user rapids --workingdir /home/rapids --entrypoint '["/entrypoint.sh"]' "$image"
buildah commit --quiet --rm "$image" localhost/stand-in
rm -rf "$root"
