#!/usr/bin/env bash
# Install those of the named system packages that are missing, saying so first. The names are Debian's.
set -euo pipefail

has_library() { PATH=$PATH:/sbin:/usr/sbin ldconfig -p | grep -F "$1" >/dev/null; }

is_present() {
  case $1 in
    fuse3) command -v fusermount3 >/dev/null && has_library libfuse3.so ;;
    libfuse2) has_library libfuse.so.2 ;;
    exfat-fuse) PATH=$PATH:/sbin:/usr/sbin command -v mount.exfat-fuse >/dev/null ;;
    exfatprogs) PATH=$PATH:/sbin:/usr/sbin command -v mkfs.exfat >/dev/null ;;
    xfsprogs) PATH=$PATH:/sbin:/usr/sbin command -v mkfs.xfs >/dev/null ;;
    locales) [ -e /usr/share/i18n/locales/en_US ] ;;
    python3-venv) false ;;
    *) command -v "$1" >/dev/null ;;
  esac
}

missing=()
for package in "$@"; do is_present "$package" || missing+=("$package"); done
[ ${#missing[@]} -gt 0 ] || exit 0

as_root=()
[ "$(id -u)" -eq 0 ] || as_root=(sudo)
echo "Installing system packages that are missing: ${missing[*]}"
if command -v apt-get >/dev/null; then
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}" >/dev/null
elif command -v dnf >/dev/null; then
  names=" ${missing[*]}"
  names=${names/ fuse3/ fuse3 fuse3-libs}
  names=${names/ exfat-fuse/}  # Fedora has none, so its test skips
  names=${names/ locales/ glibc-locale-source}
  # shellcheck disable=SC2086
  "${as_root[@]}" dnf install -y -q ${names/ libfuse2/ fuse fuse-libs}
else
  echo "There is neither apt-get nor dnf here. Install them yourself, and run this again." >&2
  exit 1
fi
