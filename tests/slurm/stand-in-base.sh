#!/usr/bin/env bash
# Builds the image localhost/stand-in in FOLDER, laid out as NVIDIA's RAPIDS image is: Debian, conda
# in /opt/conda, the user rapids, and an entry point that prints a banner. It has no RAPIDS, and an
# old NumPy in place of RAPIDS' pinned packages. Needs root, debootstrap, micromamba and buildah.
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
buildah run "$image" -- useradd --create-home --uid 1001 rapids
buildah run "$image" -- python -m pip install --quiet numpy==2.1.3
buildah config --user rapids --workingdir /home/rapids --entrypoint '["/entrypoint.sh"]' "$image"
buildah commit --quiet --rm "$image" localhost/stand-in
rm -rf "$root"
