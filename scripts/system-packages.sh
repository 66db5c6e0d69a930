#!/bin/sh
# Installs what the native back end and the virtual environments need, where this user may.
# Elsewhere it says what to install. Feedline installs without a compiler too, but is then slow.
python=${1:-python3}

has_everything() {
    include=$("$python" -c 'import ensurepip, sysconfig; print(sysconfig.get_path("include"))') &&
        printf '#include <Python.h>\n#include <jpeglib.h>\n' | c++ -x c++ -E -I "$include" - >/dev/null
}

if has_everything 2>/dev/null; then
    exit 0
fi

as_root=
[ "$(id -u)" = 0 ] || as_root="sudo -n"
if command -v apt-get >/dev/null && $as_root true 2>/dev/null; then
    $as_root apt-get update -q && $as_root apt-get install -qy g++ libjpeg-dev python3-dev python3-venv
elif command -v dnf >/dev/null && $as_root true 2>/dev/null; then
    $as_root dnf install -y gcc-c++ libjpeg-turbo-devel python3-devel
else
    echo "Feedline needs a C++ compiler, libjpeg-turbo's headers and Python's headers to be fast." >&2
    echo "Debian, Ubuntu: sudo apt install g++ libjpeg-dev python3-dev python3-venv" >&2
    echo "macOS: brew install jpeg-turbo" >&2
fi
