#!/usr/bin/env bash
# Runs the Julia package's tests on the library at $1. Without a Julia, it installs conda-forge's into .venv.
set -euo pipefail
library=$(realpath "$1")
cd "$(dirname "$0")/.."

installed=$PWD/.venv/julia
julia=${JULIA:-$(command -v julia || echo "$installed/bin/julia")}
if [ "$julia" = "$installed/bin/julia" ] && [ ! -x "$julia" ]; then
  if ! command -v micromamba >/dev/null; then
    echo "The Julia package is not tested: there is no julia, and no micromamba to install one." >&2
    # CI skips nothing for want of a package.
    [ -z "${CI:-}" ]
    exit
  fi
  micromamba create --quiet --yes --prefix "$installed" --channel conda-forge julia
fi

# The package needs only the standard library, so Pkg is kept from downloading a registry.
HEEDFUL_LIBRARY=$library JULIA_PKG_SERVER='' "$julia" --startup-file=no --project=julia -e '
  using Pkg
  empty!(Pkg.Registry.DEFAULT_REGISTRIES)
  Pkg.test(; julia_args=["-O0"])'
