# shellcheck shell=bash
# Where llama-server is. scripts/setup.d/llama puts it there, unless LLAMA_SERVER names another.

LLAMA_VERSION=9222
LLAMA_PREFIX=${XDG_CACHE_HOME:-$HOME/.cache}/tollgate/llama.cpp-$LLAMA_VERSION
LLAMA_SERVER=${LLAMA_SERVER:-$LLAMA_PREFIX/bin/llama-server}
