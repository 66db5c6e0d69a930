#!/bin/sh
# Builds the static libjpeg-turbo that release wheels hold. Needs CMake, a C compiler, and NASM on x86-64.
# Usage: build-libjpeg-turbo.sh PREFIX [ARCHIVE]. Without ARCHIVE, the source is downloaded.
set -eu
version=3.1.3
sha256=3a13a5ba767dc8264bc40b185e41368a80d5d5f945944d1dbaa4b2fb0099f4e5

prefix=${1:?usage: build-libjpeg-turbo.sh PREFIX [ARCHIVE]}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
archive=${2:-$work/source.tar.gz}
[ $# -gt 1 ] || curl --fail --silent --show-error --location --retry 3 --output "$archive" \
    "https://github.com/libjpeg-turbo/libjpeg-turbo/archive/refs/tags/$version.tar.gz"
echo "$sha256  $archive" | sha256sum --check
tar -xzf "$archive" -C "$work"

# Without REQUIRE_SIMD, a missing assembler would only make it several times slower.
cmake -S "$work/libjpeg-turbo-$version" -B "$work/build" -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_INSTALL_PREFIX="$prefix" -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_POSITION_INDEPENDENT_CODE=ON \
    -DREQUIRE_SIMD=ON -DENABLE_SHARED=OFF -DWITH_TURBOJPEG=OFF -DWITH_TOOLS=OFF -DWITH_TESTS=OFF
cmake --build "$work/build" --parallel "$(nproc)"
cmake --install "$work/build"
